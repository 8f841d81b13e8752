//! What WSL2 does differently, imitated in namespaces of the test's own.

use super::unshared;
use crate::harness::{SECRET, TestBox, binary};

#[test]
fn the_folders_that_windows_adds_to_path_stay_outside_the_box() {
    let test_box = TestBox::native();
    let read = |variable: &str| {
        let script = format!(
            "mount -t tmpfs none /mnt; mkdir -p /mnt/c/Windows /mnt/tools
            echo {SECRET} >/mnt/c/Windows/notes; echo tool >/mnt/tools/notes
            cd project
            {variable} PATH=$PATH:/mnt/c/Windows:/mnt/tools bulkhead run -- sh -c 'cat /mnt/tools/notes /mnt/c/Windows/notes'"
        );
        unshared(&test_box, &binary(), &script)
    };
    assert_eq!(read("").ok(), format!("tool\n{SECRET}\n"));
    assert_eq!(read("WSL_DISTRO_NAME=Debian").exits(1).never_shows(SECRET).stdout, "tool\n");
}
