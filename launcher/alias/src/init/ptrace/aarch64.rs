//! The registers and instructions of 64-bit Arm.

use libc::user_regs_struct;

const SVC: [u8; 4] = 0xd400_0001_u32.to_le_bytes();
const MOV_X0_X3: [u8; 4] = 0xaa03_03e0_u32.to_le_bytes();
/// The register that holds a system call's number.
const NUMBER: u32 = 8;

pub const EXIT_126: &[u8] =
    [mov(0, 126), mov(NUMBER, libc::SYS_exit_group as u16), SVC].as_flattened();
#[rustfmt::skip]
pub const EXECVE_OR_EXIT_125: &[u8] = [
    MOV_X0_X3, mov(NUMBER, libc::SYS_execve as u16), SVC,
    mov(0, 125), mov(NUMBER, libc::SYS_exit_group as u16), SVC,
].as_flattened();

/// The instruction `movz`, which puts a small number in a register.
const fn mov(register: u32, value: u16) -> [u8; 4] {
    (0xd280_0000 | (value as u32) << 5 | register).to_le_bytes()
}

/// The number of the call that a signal has interrupted. The kernel has by now moved the thread back to that call, so
/// this also finds one that the thread was about to make, which is harmless.
pub fn interrupted_call(thread: i32, registers: &user_regs_struct) -> Option<i64> {
    let is_at_a_call = super::peek(thread, registers.pc).ok()?.starts_with(&SVC);
    is_at_a_call.then_some(registers.regs[NUMBER as usize] as i64)
}

/// The kernel changes the repetition into `EINTR` unless the tracer has changed the program counter. The processor
/// ignores an address's top byte, so a tag there is such a change, and still leads to the same instruction.
pub fn repeat_call(registers: &mut user_regs_struct) {
    registers.pc |= 1 << 56;
}

pub fn entry(registers: &user_regs_struct) -> u64 {
    registers.pc
}

pub fn stack(registers: &user_regs_struct) -> u64 {
    registers.sp
}

/// The exec that the process is stopped in has yet to put its result in x0, so the first argument waits in x3.
pub fn set_arguments(registers: &mut user_regs_struct, arguments: [u64; 3]) {
    [registers.regs[3], registers.regs[1], registers.regs[2]] = arguments;
}
