//! 32-bit programs, whose system calls have other numbers and whose instructions are not the tracer's.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::harness::{TestBox, kernel};

/// The machine and the flags of an ELF header, and code that exits with 7.
const PROCESSOR: (u16, u32, &[u8]) = if cfg!(target_arch = "aarch64") {
    // mov r0, #7; mov r7, #1; svc 0
    (40, 0x0500_0000, &[7, 0, 0xa0, 0xe3, 1, 0x70, 0xa0, 0xe3, 0, 0, 0, 0xef])
} else {
    // mov eax, 1; mov ebx, 7; int 0x80
    (3, 0, &[0xb8, 1, 0, 0, 0, 0xbb, 7, 0, 0, 0, 0xcd, 0x80])
};

/// A static program: the header, one segment that maps the whole file, and the code.
fn program() -> Vec<u8> {
    let (machine, flags, code) = PROCESSOR;
    let (address, headers) = (0x10_0000, 52 + 32);
    let size = headers + code.len() as u32;
    let mut file = b"\x7fELF\x01\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    file.extend([2, machine].map(u16::to_le_bytes).concat());
    file.extend([1, address + headers, 52, 0, flags].map(u32::to_le_bytes).concat());
    file.extend([52, 32, 1, 0, 0, 0].map(u16::to_le_bytes).concat());
    file.extend([1, 0, address, address, size, size, 5, 0x1000].map(u32::to_le_bytes).concat());
    file.extend(code);
    file
}

#[test]
fn a_32_bit_program_is_killed_at_its_exec_and_told_why() {
    let test_box = TestBox::native();
    fs::write(test_box.at("written"), program()).unwrap();
    // Another process makes the copy, since a child of this one that held it open would keep it from running.
    test_box.outside("cp ../written narrow").ok();
    fs::set_permissions(test_box.at("project/narrow"), fs::Permissions::from_mode(0o755)).unwrap();
    let on_the_host = test_box.host(test_box.at("project/narrow")).status();
    if on_the_host.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::ENOEXEC)) {
        return kernel::report_not_run("all of it", "a kernel that runs 32-bit programs");
    }
    assert_eq!(on_the_host.unwrap().code(), Some(7));

    let in_the_box = test_box.shell("./narrow; echo $?");
    assert_eq!(in_the_box.says("it is a 32-bit program").stdout, "137\n");
}
