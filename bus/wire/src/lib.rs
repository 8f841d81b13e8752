//! The messages of `bulkhead.proto`, and the link that carries them with descriptors.
//!
//! Trusts no peer: every frame is bounded before it is read. Starts no thread, so the launcher and
//! the alias can use it and still fork.

mod exact;
mod link;
pub mod programs;
pub mod subcommand;
pub mod text;

pub use exact::open_exact;
pub use link::{Link, LinkError, MAX_DESCRIPTORS, MAX_FRAME_BYTES};

/// The generated message types.
pub mod proto {
    #![allow(clippy::large_enum_variant)]
    include!(concat!(env!("OUT_DIR"), "/bulkhead.v1.rs"));

    impl Verdict {
        /// Whether the effect may go ahead.
        pub fn permits(&self) -> bool {
            matches!(self.cause(), Cause::Permitted | Cause::Exempt)
        }
    }

    impl std::hash::Hash for Ask {
        fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
            state.write(&prost::Message::encode_to_vec(self));
        }
    }

    impl std::fmt::Debug for EgressSetup {
        fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            formatter.debug_struct("EgressSetup").finish_non_exhaustive()
        }
    }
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

/// `argv[0]` of a sandbox's init. The caller's name and the sandbox's number follow, and the files
/// checkpoint reads both from `/proc`: nothing inside a sandbox can write its init's memory.
pub const INIT_NAME: &str = "bulkhead-init";
