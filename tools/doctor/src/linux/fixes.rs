//! What to do about each lack, in commands that fit this host.

use super::Fix;
use super::apparmor::Profile;
use super::facts::{Engine, Facts};

const DOCKER_FLAGS: &str = include_str!("../../../../deploy/docker.flags");
const PODMAN_FLAGS: &str = include_str!("../../../../deploy/podman.flags");
/// Where the fix for a container saves the seccomp profile, since the host may have no copy of `deploy/`.
const SECCOMP_FILE: &str = "bulkhead-seccomp.json";
/// Files are applied in the order of their names, and the last setting holds.
const SYSCTL_FILE: &str = "/etc/sysctl.d/zz-bulkhead.conf";

/// A change to the kernel's settings, which a container cannot make. `sudo ` marks what needs root.
fn on_the_host(facts: &Facts, advice: &str, commands: &[&str]) -> Fix {
    let mut fix = Fix::new(advice, commands);
    if facts.container.is_some() {
        fix.advice += " Do this on the host, outside the container.";
    } else if facts.is_root {
        fix.commands.iter_mut().for_each(|command| *command = command.replace("sudo ", ""));
    }
    fix
}

pub(super) fn unset(variable: &str) -> Fix {
    Fix::new(format!("{variable} holds Bulkhead back."), &[&format!("unset {variable}")])
}

pub(super) fn sysctl(facts: &Facts, name: &str, value: u64) -> Fix {
    let keep = format!("echo '{name} = {value}' | sudo tee -a {SYSCTL_FILE}");
    let set = format!("sudo sysctl -w {name}={value}");
    on_the_host(facts, "Change the setting, now and for every boot.", &[&set, &keep])
}

pub(super) fn locked_ptrace(facts: &Facts) -> Fix {
    let advice = "Mode 3 holds until the next boot. Change the 3 to 1 in the file that this \
                  command finds, and reboot.";
    let find = "grep -Rs ptrace_scope /etc/sysctl.conf /etc/sysctl.d /usr/lib/sysctl.d";
    on_the_host(facts, advice, &[find])
}

pub(super) fn apparmor(facts: &Facts) -> Fix {
    let mut advice = String::from("Give Bulkhead an AppArmor profile that allows user namespaces.");
    // A container is put under the profile by name, so the path in it does not matter.
    let Profile { name, lines } = match facts.container {
        Some(_) => Profile::shipped(),
        None => Profile::attached_to(&facts.launcher),
    };
    if facts.container.is_none() && facts.launcher_is_replaceable {
        advice += " Root is not alone in being able to write this path, and any program put there \
                   gets them too. To avoid that, first install Bulkhead in /usr/local/bin.";
    }
    let words: String = lines.iter().map(|line| format!("  '{line}' \\\n")).collect();
    let file = format!("/etc/apparmor.d/{name}");
    let write = format!("printf '%s\\n' \\\n{words}  | sudo tee {file}");
    on_the_host(facts, &advice, &[&write, &format!("sudo apparmor_parser -r {file}")])
}

/// The fix names every flag, since each lack hides the next and one new container should be enough.
pub(super) fn container(facts: &Facts, engine: Engine) -> Fix {
    let (program, flags) = match engine {
        Engine::Docker => ("docker", DOCKER_FLAGS),
        Engine::Podman => ("podman", PODMAN_FLAGS),
    };
    let mut advice = String::from(
        "Start the container with these flags, and your image in place of IMAGE. They weaken the \
         container, so do not be root in it.",
    );
    let mut flags = flags.replace("deploy/seccomp.json", SECCOMP_FILE);
    let mut commands = Vec::new();
    // There, it is just the unconfined process that is refused a user namespace.
    if facts.apparmor_restricts() {
        advice += " The first two commands give the host the AppArmor profile that it names.";
        commands = apparmor(facts).commands;
        let named = format!("apparmor={}", Profile::shipped().name);
        flags = flags.replace("apparmor=unconfined", &named);
    }
    commands.push(format!(
        "{program} run --rm --entrypoint bulkhead IMAGE doctor --seccomp-profile >{SECCOMP_FILE}"
    ));
    let flags: String = flags.lines().map(|flag| format!("  {flag} \\\n")).collect();
    commands.push(format!("{program} run -it --user \"$(id -u):$(id -g)\" \\\n{flags}  IMAGE"));
    Fix { advice, commands }
}

/// For a call that the kernel has and that something refuses.
pub(super) fn refused(facts: &Facts, kernel_option: &str) -> Fix {
    let advice = match (facts.container, facts.enforced_profile()) {
        (Some(engine), _) => return container(facts, engine),
        (None, Some(profile)) => format!(
            "This process is held to the AppArmor profile `{profile}`. Start Bulkhead from a \
             terminal that is not."
        ),
        (None, None) if facts.under_seccomp => "This process is under a seccomp filter. Start \
             Bulkhead outside the sandbox, pod or systemd unit that set it."
            .into(),
        (None, None) => {
            format!("Use a kernel that has {kernel_option}, and do not start Bulkhead in a chroot.")
        }
    };
    Fix::new(advice, &[])
}

pub(super) fn covered_proc(facts: &Facts) -> Fix {
    match facts.container {
        None if !facts.proc_covers.is_empty() => Fix::new(
            "Start Bulkhead where nothing is mounted over a part of /proc: outside this sandbox, \
             or in a systemd unit with no ProtectKernelTunables, ProtectKernelLogs or ProcSubset.",
            &[],
        ),
        _ => refused(facts, "CONFIG_PROC_FS"),
    }
}

pub(super) fn landlock(facts: &Facts) -> Fix {
    let mut numbers = facts.kernel.split(['.', '-']).map(|part| part.parse::<u32>().unwrap_or(0));
    if (numbers.next(), numbers.next()) < (Some(5), Some(19)) {
        let advice = format!("Linux {} is too old. Boot 5.19 or later.", facts.kernel);
        return on_the_host(facts, &advice, &[]);
    }
    let list = match (&facts.modules, facts.container) {
        (Some(modules), _) if !modules.contains("landlock") => format!("`lsm=landlock,{modules}`"),
        _ if facts.under_seccomp => return refused(facts, "CONFIG_SECURITY_LANDLOCK"),
        _ => "`landlock` to the list `lsm=`".into(),
    };
    let advice = format!(
        "On the kernel's command line, add {list}, and reboot. With GRUB, that line is \
         GRUB_CMDLINE_LINUX in /etc/default/grub. The kernel must have CONFIG_SECURITY_LANDLOCK."
    );
    on_the_host(facts, &advice, &[])
}

pub(super) fn fuse_module(facts: &Facts) -> Fix {
    let keep = "echo fuse | sudo tee /etc/modules-load.d/bulkhead-fuse.conf";
    on_the_host(facts, "Load FUSE, now and at every boot.", &["sudo modprobe fuse", keep])
}

pub(super) fn fuse_mode(facts: &Facts) -> Fix {
    let keep =
        r#"echo 'KERNEL=="fuse", MODE="0666"' | sudo tee /etc/udev/rules.d/99-bulkhead.rules"#;
    let advice = "Open the device to every user, as distributions do, now and at every boot.";
    on_the_host(facts, advice, &["sudo chmod 0666 /dev/fuse", keep])
}

pub(super) fn nftables(facts: &Facts) -> Fix {
    let load = "sudo modprobe -a nf_tables nft_chain_nat nft_redir";
    on_the_host(facts, "Load the kernel's modules for it.", &[load])
}

pub(super) fn cgroup(facts: &Facts) -> Fix {
    let subject = "This matters only to a box with [limits].";
    if !facts.has_systemd {
        let advice = "For exact ones, start Bulkhead alone in a cgroup v2 that it can write.";
        return Fix::new(format!("{subject} {advice}"), &[]);
    }
    let manager = if facts.is_root { "" } else { " --user" };
    Fix::new(
        format!("{subject} For exact ones, start `bulkhead run` in the way that this is started."),
        &[&format!("systemd-run{manager} --scope -p Delegate=yes bulkhead doctor")],
    )
}

pub(super) fn controllers(facts: &Facts) -> Fix {
    if facts.is_root || !facts.has_systemd {
        return Fix::new("Enable them in cgroup.subtree_control of the cgroup above.", &[]);
    }
    let folder = "/etc/systemd/system/user@.service.d";
    let write = format!(
        "printf '[Service]\\nDelegate=cpu memory pids\\n' | sudo tee {folder}/bulkhead.conf"
    );
    let commands = [&format!("sudo mkdir -p {folder}"), &write, "sudo systemctl daemon-reload"];
    on_the_host(facts, "Have systemd delegate them to users, and log in again.", &commands)
}

pub(super) fn bash(facts: &Facts) -> Fix {
    let sudo = if facts.is_root { "" } else { "sudo " };
    let commands = facts.installer.map(|install| format!("{sudo}{install} bash"));
    Fix { advice: "Install bash.".into(), commands: commands.into_iter().collect() }
}

pub(super) fn programs() -> Fix {
    Fix::new(
        "Install Bulkhead again, and keep all of its programs in one folder. To have `bulkhead` \
         somewhere else, make a symbolic link to it and not a copy.",
        &[],
    )
}
