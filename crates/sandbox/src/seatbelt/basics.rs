//! The parts of a profile that name no path of the box's.

/// Version 1 leaves some operations open unless they are denied by name.
pub(super) const FIRST: &str = r#"(version 1)
(deny default)
(deny process-info* file-link file-map-executable)
(allow process-info* (target self))
; The loader opens the root folder.
(allow file-read-data file-read-metadata (literal "/"))
(allow file-read* file-read-data file-read-metadata
  (literal "/dev/null") (literal "/dev/random") (literal "/dev/urandom") (literal "/dev/zero"))
(allow file-write-data (literal "/dev/null"))
; Not kern.procargs2, which gives the arguments and variables of other programs.
(allow sysctl-read
  (sysctl-name-prefix "hw.") (sysctl-name-prefix "kern.os") (sysctl-name-prefix "machdep.cpu.")
  (sysctl-name "kern.argmax") (sysctl-name "kern.hostname") (sysctl-name "kern.maxfiles")
  (sysctl-name "kern.maxfilesperproc") (sysctl-name "kern.maxproc") (sysctl-name "kern.ngroups")
  (sysctl-name "kern.usrstack64") (sysctl-name "kern.version") (sysctl-name "vm.loadavg"))
"#;

pub(super) const SERVICE: &str = r#"(allow signal (target self))
; It accepts on the sockets that it was handed.
(allow network-inbound (regex #"[.]sock$"))
"#;

pub(super) const WORKLOAD: &str = r#"(allow process-fork)
(allow process-info* signal (target same-sandbox))
; Runtimes read their own start time and parent here. It holds no arguments or variables.
(allow sysctl-read (sysctl-name-prefix "kern.proc.pid."))
; JavaScript runtimes die without the account's name and the list of interfaces.
(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo"))
(allow sysctl-read (sysctl-name-prefix "net."))
(allow system-socket (socket-domain AF_ROUTE))
; Python's locks.
(allow ipc-posix-sem)
(allow file-read-metadata (literal "/dev") (literal "/dev/stdin") (literal "/dev/stdout") (literal "/dev/stderr"))
(allow file-read-data file-read-metadata file-write-data (subpath "/dev/fd"))
; Init asks the operator's terminal for its size and settings, and opens a new one. It can open no other.
(allow pseudo-tty)
(allow file-ioctl file-read-metadata (regex #"^/dev/ttys[0-9]+$"))
(allow file-ioctl file-read-data file-read-metadata file-write-data (literal "/dev/ptmx") (literal "/dev/tty"))
(allow file-read-data file-write-data
  (require-all (regex #"^/dev/ttys[0-9]+$") (extension "com.apple.sandbox.pty")))
"#;

/// Allows any IP address and the system's resolver, and no other Unix socket.
pub(super) const INTERNET: &str = r#"(allow network-outbound (remote ip "*:*") (literal "/private/var/run/mDNSResponder"))
(allow file-read-metadata (literal "/private/var/run") (literal "/private/var/run/mDNSResponder"))
(allow mach-lookup
  (global-name "com.apple.SystemConfiguration.DNSConfiguration") (global-name "com.apple.dnssd.service")
  (global-name "com.apple.system.opendirectoryd.libinfo"))
(allow sysctl-read (sysctl-name-prefix "net."))
(allow system-socket (socket-domain AF_ROUTE) (socket-domain AF_SYSTEM))
"#;

/// Lets a workload that has the internet use the system's check of certificates. No other may, since that service
/// fetches the URLs in a certificate, past the gateway.
pub(super) const TRUST: &str = "(allow mach-lookup (global-name \"com.apple.trustd.agent\"))\n";

/// Newer operations are guarded by `defined?`, because a name that this macOS does not know would fail the whole
/// profile.
pub(super) const LAST: &str = r#"(deny file-write-acl file-write-flags file-write-setugid)
; F_MAKECOMPRESSED and F_TRANSFEREXTENTS, which change a file that is open only for reading.
(deny system-fcntl (fcntl-command 80 110))
(deny file-chroot file-mknod file-mount file-mount-update file-unmount)
(deny fs-snapshot-create fs-snapshot-delete fs-snapshot-mount fs-snapshot-revert)
(if (defined? 'file-graft) (deny file-graft))
(if (defined? 'file-ungraft) (deny file-ungraft))
"#;
