//! The messages of the public contract (`bulkhead.proto`) and of the private protocols
//! (`private.proto`), and the channel that carries them with descriptors.
//!
//! Trusts no peer: every frame is bounded before it is read. Starts no thread, so the launcher and
//! the alias can use it and still fork.

pub mod address;
mod channel;
mod exact;
mod in_flight;
pub mod procfs;
pub mod programs;
pub mod subcommand;
mod sync;
pub mod text;

pub use channel::{Channel, ChannelError, MAX_DESCRIPTORS, MAX_FRAME_BYTES};
pub use exact::open_exact;
pub use sync::lock;

/// The generated message types.
pub mod v1 {
    #![allow(clippy::large_enum_variant)]
    include!(concat!(env!("OUT_DIR"), "/bulkhead.v1.rs"));

    impl Verdict {
        /// Whether the effect may go ahead.
        pub fn permits(&self) -> bool {
            matches!(self.cause(), Cause::Permitted | Cause::Exempt)
        }

        /// Whether the operation goes on, be it with a substitute for the host's file.
        pub fn goes_on(&self) -> bool {
            self.permits() || matches!(self.cause(), Cause::Masked | Cause::HeldForReview)
        }
    }

    impl GitReply {
        pub fn success(output: impl Into<Vec<u8>>) -> Self {
            Self { output: output.into(), status: Some(0), ..Self::default() }
        }

        pub fn failure(cause: impl std::fmt::Display) -> Self {
            Self { status: Some(1), ..Self::notice(cause) }
        }

        /// A line of Bulkhead's own, which may hold an agent's text.
        pub fn notice(sentence: impl std::fmt::Display) -> Self {
            let message = format!("bulkhead: {}\n", crate::text::printable(&sentence.to_string()));
            Self { message, ..Self::default() }
        }
    }

    impl std::hash::Hash for Ask {
        fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
            state.write(&prost::Message::encode_to_vec(self));
        }
    }

    /// Shows only the name of each message that `build.rs` lists as secret.
    macro_rules! opaque_debug {
        ($($message:ty),*) => {$(
            impl std::fmt::Debug for $message {
                fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                    formatter.debug_struct(stringify!($message)).finish_non_exhaustive()
                }
            }
        )*};
    }
    opaque_debug!(Attach, EgressSetup, Portable, Secret, ShellSetup, StartJob);
    opaque_debug!(shell_setup::McpServer, shell_setup::Tool);
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// The contract version that this build speaks.
pub const VERSION: u32 = 1;

/// The name of the socket that takes `Answer`, in the folder above the roles' folders.
pub const APPROVALS_SOCKET: &str = "approvals.sock";
/// The name of the socket that takes `ScoreQuestion`, in the same folder.
pub const SCORE_SOCKET: &str = "score.sock";
/// No decision model's window holds a longer text.
pub const MAX_SCORED_BYTES: usize = 64 << 10;
/// How many of a decision model's addresses are tried.
pub const MAX_SCORE_ADDRESSES: u32 = 8;

// The gateway and the decider must assume the same of a request that they cannot measure.

/// The size under which a body that could not be measured is decided, and at which it is cut off.
/// It is above any cap that a rule would set, yet millions can be summed without overflow.
pub const UNMEASURED_BYTES: u64 = 1 << 40;
/// The largest context window of the usual models.
pub const CONTEXT_WINDOW: u64 = 1 << 20;
/// The most that they write in one reply. It stands for the limit of a request that states none.
pub const LONGEST_OUTPUT: u64 = 128 << 10;

/// Stands in for a secret in a masked file, and for the user's git log-ins.
pub const MASK: &str = "masked-by-bulkhead";
/// The hosts of GitHub's API, which `--gh` opens.
pub const GH_HOSTS: [&str; 2] = ["api.github.com", "uploads.github.com"];

/// The only variable of a service that runs without a box.
pub const STANDALONE_VARIABLE: &str = "BULKHEAD_STANDALONE";

/// `argv[0]` of a sandbox's init. The caller's name and the sandbox's number follow, and the files
/// checkpoint reads both from `/proc`: nothing inside a sandbox can write its init's memory.
pub const INIT_NAME: &str = "bulkhead-init";
/// What stands for the caller `python` there. That init is in the shell's process list, where `pgrep -f python` must
/// not find it.
pub const PYTHONS_INIT: &str = "scripts";

impl v1::kernel_refusal::Kind {
    /// It is logged as the rule `enforcement:<gate>`.
    pub fn gate(self) -> &'static str {
        match self {
            Self::SystemCall => "system-call",
            Self::NestedSandbox => "nested-sandbox",
            Self::Debugger => "debugger",
            Self::Gpu => "gpu",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::v1::*;

    #[test]
    fn no_message_shows_its_secret() {
        let text = || String::from("hunter2");
        let env = || vec![text().into_bytes()];
        let set_up =
            |service| format!("{:?}", Setup { service: Some(service), ..Setup::default() });
        let job = to_init::Body::Start(StartJob { env: env(), ..StartJob::default() });
        let fixed = vec![portable::Variables { caller: "agent".into(), env: env() }];
        let shown = [
            format!("{:?}", Secret { text: text(), ..Secret::default() }),
            format!("{:?}", Attach { env: env(), ..Attach::default() }),
            format!("{:?}", ToInit { body: Some(job) }),
            format!("{:?}", Portable { fixed, ..Portable::default() }),
            format!("{:?}", shell_setup::Tool { env: env(), ..Default::default() }),
            set_up(setup::Service::Shell(ShellSetup { env: env(), ..ShellSetup::default() })),
            set_up(setup::Service::Egress(EgressSetup {
                ca_key_pem: text(),
                ..Default::default()
            })),
        ];
        for line in shown {
            // Bytes are shown as numbers.
            assert!(!line.contains("hunter2") && !line.contains("104, 117"), "{line}");
        }
    }
}
