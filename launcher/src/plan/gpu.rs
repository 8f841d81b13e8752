//! What `--gpu` shows: the devices for computing and rendering, and what their drivers read. No display is among them.

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use bulkhead_sandbox::Sandbox;

/// Each folder, with how the names of the devices in it begin.
const DEVICES: [(&str, &[&str]); 3] = [
    ("/dev", &["dxg", "kfd", "nvidia"]),
    ("/dev/dri", &["renderD"]),
    ("/dev/nvidia-caps", &["nvidia-cap"]),
];
const DISPLAY: &str = "nvidia-modeset";

#[rustfmt::skip]
const DESCRIPTIONS: &[&str] = &[
    "/sys/bus/pci", "/sys/class/drm", "/sys/class/kfd", "/sys/dev/char", "/sys/devices",
    "/sys/module/amdgpu", "/sys/module/nvidia", "/sys/module/nvidia_uvm",
];

pub(crate) fn devices() -> Vec<PathBuf> {
    let mut found = Vec::new();
    for (folder, prefixes) in DEVICES {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            if name != DISPLAY
                && prefixes.iter().any(|prefix| name.starts_with(prefix))
                && entry.metadata().is_ok_and(|it| it.file_type().is_char_device())
            {
                found.push(entry.path());
            }
        }
    }
    found
}

pub(super) fn show_in(sandbox: &mut Sandbox) {
    let devices = devices();
    if devices.is_empty() {
        return;
    }
    DESCRIPTIONS.iter().for_each(|path| sandbox.expose_resolved(Path::new(path)));
    sandbox.devices.extend(devices);
}

/// CUDA fails to start unless it can name its threads there.
pub(crate) fn needs_a_writable_proc() -> bool {
    Path::new("/dev/nvidiactl").exists()
}
