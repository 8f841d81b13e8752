//! The built-in actions. The schema crate declares their fields.

/// The fields of an `http:request`'s output that a model's reply gives.
pub const USAGE: [&str; 2] = ["input_tokens", "output_tokens"];
/// The entity type of every built-in action.
pub const ACTION_TYPE: &str = "Box::Action";
/// The only principal, as entity type and id.
pub const PRINCIPAL: (&str, &str) = ("Box::Agent", "self");
/// The only resource, as entity type and id.
pub const RESOURCE: (&str, &str) = ("Box::Resource", "unused");

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Action {
    FsRead,
    FsWrite,
    FsDelete,
    FsMove,
    /// Reserved: never raised.
    FsOther,
    NetConnect,
    HttpRequest,
    ShellExec,
    ShellSpawn,
    McpCall,
}

impl Action {
    pub const ALL: [Self; 10] = [
        Self::FsRead,
        Self::FsWrite,
        Self::FsDelete,
        Self::FsMove,
        Self::FsOther,
        Self::NetConnect,
        Self::HttpRequest,
        Self::ShellExec,
        Self::ShellSpawn,
        Self::McpCall,
    ];
    pub const FILES: [Self; 4] = [Self::FsRead, Self::FsWrite, Self::FsDelete, Self::FsMove];
    pub const COMMANDS: [Self; 2] = [Self::ShellExec, Self::ShellSpawn];
    pub const NETWORK: [Self; 2] = [Self::NetConnect, Self::HttpRequest];
    /// Every input field of a file action. None is optional.
    pub const FILE_FIELDS: [&str; 4] = ["caller", "labels", "operation", "path"];

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|action| action.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::FsRead => "fs:read",
            Self::FsWrite => "fs:write",
            Self::FsDelete => "fs:delete",
            Self::FsMove => "fs:move",
            Self::FsOther => "fs:other",
            Self::NetConnect => "net:connect",
            Self::HttpRequest => "http:request",
            Self::ShellExec => "shell:exec",
            Self::ShellSpawn => "shell:spawn",
            Self::McpCall => "mcp:call",
        }
    }

    /// The part of the name before the colon.
    pub fn category(self) -> &'static str {
        self.name().split(':').next().unwrap_or_default()
    }

    /// For a file action, the entity type of `input.operation`.
    pub fn operation_type(self) -> Option<&'static str> {
        match self {
            Self::FsRead => Some("Box::FsReadOperation"),
            Self::FsWrite => Some("Box::FsWriteOperation"),
            Self::FsDelete => Some("Box::FsDeleteOperation"),
            Self::FsMove => Some("Box::FsMoveOperation"),
            Self::FsOther => Some("Box::FsOtherOperation"),
            _ => None,
        }
    }

    pub fn is_file(self) -> bool {
        self.operation_type().is_some()
    }

    pub fn is_command(self) -> bool {
        Self::COMMANDS.contains(&self)
    }
}
