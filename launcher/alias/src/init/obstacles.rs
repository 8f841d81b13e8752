//! Explains what the kernel has refused a program: a system call, a sandbox of its own, or tracing.
//!
//! Many programs try such a call and do without it. So a refusal is told only if the program then fails, and its
//! failure is not handled by a parent.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use bulkhead_proto::ChannelError;
use bulkhead_proto::procfs::ProcFile;
use bulkhead_proto::programs::{SHELLS, is_plain_name};
use bulkhead_proto::text::{self, as_text};
use bulkhead_proto::v1::{Exec, KernelRefusal, from_init, kernel_refusal::Kind};
use bulkhead_sandbox::linux::{Purpose, RefusedCalls};
use rustix::process::{Pid, getpgid};

use super::Init;
use crate::client::Ended;
use crate::stderr;

/// A program that fails later than this has coped with the refusal.
const CAUSES_WITHIN: Duration = Duration::from_secs(10);
const MAX_PARENTS: usize = 8;
const MAX_REMEMBERED: usize = 1024;
const CRASHES: [i32; 5] = [libc::SIGABRT, libc::SIGILL, libc::SIGSEGV, libc::SIGSYS, libc::SIGTRAP];

pub(super) struct Obstacles {
    pub calls: Option<RefusedCalls>,
    /// By the process whose failure would show that it mattered. Each is dropped when that process ends.
    untold: HashMap<i32, Refusal>,
    /// Some process may be a debugger's child, which init does not trace.
    pub has_released: bool,
    told: HashSet<(u64, Option<Pid>, String)>,
}

struct Refusal {
    program: String,
    obstacle: Obstacle,
    at: Instant,
}

#[derive(Clone, Copy, PartialEq)]
enum Obstacle {
    Call(&'static str),
    Sandbox,
    Tracing,
    Attaching,
    LeakCheck,
    Gpu,
}

impl Obstacles {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self {
            calls: RefusedCalls::inherited()?,
            untold: HashMap::new(),
            has_released: false,
            told: HashSet::new(),
        })
    }

    /// Notes a program that fails in a box before it makes any call that is reported.
    pub fn note_exec(&mut self, exec: &Exec) {
        let program = file_name(text::path(&exec.executable));
        let has_a_pid = || exec.argv.iter().any(|word| word == b"-p" || word.starts_with(b"--pid"));
        let obstacle = match program.as_str() {
            "py-spy" if has_a_pid() => Obstacle::Attaching,
            "py-spy" => Obstacle::Tracing,
            "nvidia-smi" if !Path::new("/dev/nvidiactl").exists() => Obstacle::Gpu,
            "rocminfo" if !Path::new("/dev/kfd").exists() => Obstacle::Gpu,
            _ => return,
        };
        if self.calls.is_some() && stderr::is_kept(exec.pid) {
            self.untold.insert(exec.pid, Refusal { program, obstacle, at: Instant::now() });
        }
    }

    /// The process may now trace its children.
    pub fn note_release(&mut self, pid: i32) {
        self.has_released = true;
        self.untold.retain(|known, it| *known != pid || it.obstacle != Obstacle::Tracing);
    }
}

impl Init {
    pub(super) fn answer_refused_call(&mut self) -> Result<(), ChannelError> {
        let Some(call) = self.obstacles.calls.as_ref().and_then(RefusedCalls::take) else {
            return Ok(());
        };
        if let Purpose::Displace(names) = call.purpose {
            self.make_way(&call, names);
            return Ok(());
        }
        let program = self.tracer.program_of(call.thread);
        let obstacle = self.obstacle_of(call.purpose, program);
        // The caller still waits, so its entry in `/proc` is there and it has not yet printed its own error.
        if let Some((pid, obstacle)) = program.zip(obstacle) {
            let refusal = Refusal { program: name_of(call.thread), obstacle, at: Instant::now() };
            if matches!(obstacle, Obstacle::Tracing | Obstacle::Attaching) {
                // A debugger goes on after it.
                if stderr::is_kept(pid) {
                    self.tell_refusal(pid, &refusal)?;
                }
            } else if let Some(outermost) = self.answerable_for(pid) {
                self.obstacles.untold.insert(outermost, refusal);
            }
        }
        self.obstacles.calls.iter().for_each(|calls| calls.answer(&call, program.is_some()));
        Ok(())
    }

    /// `pid` has not been reaped yet.
    pub(super) fn explain_failure(&mut self, pid: i32, ended: Ended) -> Result<(), ChannelError> {
        let has_failed = match ended {
            Ended::Exited(status) => status != 0,
            Ended::Killed(signal) => CRASHES.contains(&signal),
        };
        match self.obstacles.untold.remove(&pid) {
            Some(refusal) if has_failed && refusal.at.elapsed() < CAUSES_WITHIN => {
                self.tell_refusal(pid, &refusal)
            }
            _ => Ok(()),
        }
    }

    fn obstacle_of(&self, purpose: Purpose, program: Option<i32>) -> Option<Obstacle> {
        Some(match purpose {
            Purpose::Probe | Purpose::Displace(_) => return None,
            Purpose::Other(name) => Obstacle::Call(name),
            Purpose::Sandbox => Obstacle::Sandbox,
            Purpose::UntracedChild => Obstacle::LeakCheck,
            Purpose::TraceMe => Obstacle::Tracing,
            Purpose::Trace(target) => {
                // The kernel refuses only a target that init traces.
                self.tracer.program_of(target)?;
                let parent = parent_of(target).and_then(|parent| self.tracer.program_of(parent));
                if parent == program { Obstacle::Tracing } else { Obstacle::Attaching }
            }
        })
    }

    /// The program whose failure the agent would see. One that takes its child's errors answers for that child, unless
    /// it is a shell, where the agent has chosen where they go.
    fn answerable_for(&self, mut pid: i32) -> Option<i32> {
        for _ in 0..MAX_PARENTS {
            match parent_of(pid).and_then(|parent| self.tracer.program_of(parent)) {
                Some(parent)
                    if !SHELLS.contains(&name_of(parent).as_str())
                        && stderr::of(parent) != stderr::of(pid) =>
                {
                    pid = parent;
                }
                _ => break,
            }
        }
        stderr::is_kept(pid).then_some(pid)
    }

    /// Returns once the refusal is in the log.
    fn tell_refusal(&mut self, pid: i32, refusal: &Refusal) -> Result<(), ChannelError> {
        let Refusal { program, obstacle, .. } = refusal;
        let (kind, reason) = obstacle.reason();
        let sentence = format!("'{program}' {reason}.{}", obstacle.remedy(program));
        if self.obstacles.told.len() >= MAX_REMEMBERED {
            self.obstacles.told.clear();
        }
        let job = self.tracer.job_of(pid).unwrap_or_default();
        if !self.obstacles.told.insert((job, getpgid(Pid::from_raw(pid)).ok(), sentence.clone())) {
            return Ok(());
        }
        self.tell(pid, &sentence);
        let logged = KernelRefusal { pid, program: program.clone(), kind: kind.into(), reason };
        self.send_until_recorded(from_init::Body::KernelRefusal(logged), pid)
    }
}

impl Obstacle {
    /// The text follows the program's name.
    fn reason(self) -> (Kind, String) {
        let (kind, reason) = match self {
            Self::Call(name) => {
                let reason = format!("was refused the system call {name}, which no grant allows");
                return (Kind::SystemCall, reason);
            }
            Self::Sandbox => (
                Kind::NestedSandbox,
                "cannot make a sandbox or a namespace inside the box, which no grant allows; turn its own sandbox off, \
                 or run it outside",
            ),
            Self::Tracing => {
                (Kind::Debugger, "cannot trace a program, since the box traces each one")
            }
            Self::Attaching => (
                Kind::Debugger,
                "cannot attach to a process that the box traces, and must start the program itself",
            ),
            Self::LeakCheck => (
                Kind::SystemCall,
                "cannot start an untraced thread, which LeakSanitizer needs; set ASAN_OPTIONS=detect_leaks=0",
            ),
            Self::Gpu => (Kind::Gpu, "finds no GPU in the box"),
        };
        (kind, reason.into())
    }

    fn remedy(self, program: &str) -> String {
        match self {
            Self::Tracing | Self::Attaching if is_plain_name(program) => format!(
                " To let it trace the programs that it starts, the user can run `bulkhead allow --debugger {program}` \
                 outside the box, or start the box with that flag."
            ),
            Self::Gpu => " If there is one, the user can run `bulkhead allow --gpu` and start the box again, or start \
                          it with that flag."
                .into(),
            _ => String::new(),
        }
    }
}

fn name_of(thread: i32) -> String {
    file_name(&fs::read_link(format!("/proc/{thread}/exe")).unwrap_or_default())
}

fn file_name(path: &Path) -> String {
    as_text(path.file_name().unwrap_or_default())
}

pub(super) fn parent_of(thread: i32) -> Option<i32> {
    ProcFile::read(format!("/proc/{thread}/status")).ok()?.number("PPid")
}
