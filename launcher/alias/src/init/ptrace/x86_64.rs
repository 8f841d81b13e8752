//! The registers and instructions of x86-64.

use libc::user_regs_struct;

#[rustfmt::skip]
pub const EXIT_126: &[u8] = &[
    0xb8, 231, 0, 0, 0, // mov eax, SYS_exit_group
    0xbf, 126, 0, 0, 0, // mov edi, 126
    0x0f, 0x05,         // syscall
];
#[rustfmt::skip]
pub const EXECVE_OR_EXIT_125: &[u8] = &[
    0xb8, 59, 0, 0, 0,  // mov eax, SYS_execve
    0x0f, 0x05,         // syscall
    0xb8, 231, 0, 0, 0, // mov eax, SYS_exit_group
    0xbf, 125, 0, 0, 0, // mov edi, 125
    0x0f, 0x05,         // syscall
];

/// The number of the call that a signal has interrupted, if its handler decides whether it is made again.
pub fn interrupted_call(_thread: i32, registers: &user_regs_struct) -> Option<i64> {
    const ERESTARTSYS: i64 = 512;
    (registers.rax as i64 == -ERESTARTSYS).then_some(registers.orig_rax as i64)
}

pub fn repeat_call(registers: &mut user_regs_struct) {
    const ERESTARTNOINTR: i64 = 513;
    registers.rax = -ERESTARTNOINTR as u64;
}

pub fn entry(registers: &user_regs_struct) -> u64 {
    registers.rip
}

pub fn stack(registers: &user_regs_struct) -> u64 {
    registers.rsp
}

pub fn set_arguments(registers: &mut user_regs_struct, arguments: [u64; 3]) {
    [registers.rdi, registers.rsi, registers.rdx] = arguments;
}
