//! Signs a commit or a tag with the key and the program that the user's git would use.

use std::fs;

use bulkhead_proto::v1::{GitReply, GitSign};
use bulkhead_proto::{Channel, MASK};

use crate::GitAccess;
use crate::settings::Settings;
use bulkhead_preset::programs::AccessError;

const KEY: &str = "user.signingkey";

/// The value of `gpg.format`, if the user signs at all.
fn format(settings: &Settings) -> Option<&str> {
    let is_on = |key| {
        settings
            .any(key)
            .is_some_and(|it| !["", "0", "false", "no", "off"].contains(&&*it.to_lowercase()))
    };
    let signs =
        [KEY, "commit.gpgsign", "tag.gpgsign", "gpg.ssh.defaultkeycommand"].into_iter().any(is_on);
    let format = settings.any("gpg.format").unwrap_or("openpgp");
    (signs && ["openpgp", "ssh", "x509"].contains(&format)).then_some(format)
}

pub(crate) fn settings_for_the_box(settings: &Settings, alias: &str) -> Vec<(String, String)> {
    let Some(format) = format(settings) else { return Vec::new() };
    // Git will not sign with SSH unless some key is named.
    let key = if format == "ssh" { Some(MASK) } else { settings.any(KEY) };
    let own =
        [("gpg.format".into(), format.into()), (format!("gpg.{format}.program"), alias.into())];
    own.into_iter().chain(key.map(|key| (KEY.into(), key.into()))).collect()
}

impl GitAccess<'_> {
    pub(crate) fn sign(&self, call: &GitSign, caller: &Channel) -> Result<GitReply, AccessError> {
        let settings = &self.settings;
        let identity = settings.any("user.name").zip(settings.any("user.email"));
        let key = settings
            .any(KEY)
            .map(Into::into)
            .or(identity.map(|(name, email)| format!("{name} <{email}>")));
        let program = match (format(settings), &call.key) {
            (Some("ssh"), None) => return self.sign_with_ssh(&call.payload, caller),
            (Some("openpgp"), Some(_)) if call.key == key => {
                settings.own("gpg.openpgp.program").or(settings.own("gpg.program")).unwrap_or("gpg")
            }
            (Some("x509"), Some(_)) if call.key == key => {
                settings.own("gpg.x509.program").unwrap_or("gpgsm")
            }
            _ => return Ok(GitReply { is_declined: true, ..GitReply::default() }),
        };
        let mut gpg = self.programs.command(program)?;
        gpg.args(["--status-fd=2", "-bsau"]).args(key);
        let signed = self.programs.run(&mut gpg, program, &call.payload, Some(caller))?;
        // Git reads on standard error that the signature was made.
        Ok(GitReply {
            output: signed.stdout.into(),
            message: signed.stderr,
            status: Some(signed.status),
            is_declined: false,
        })
    }

    fn sign_with_ssh(&self, payload: &[u8], caller: &Channel) -> Result<GitReply, AccessError> {
        let program = self.settings.own("gpg.ssh.program").unwrap_or("ssh-keygen");
        let key = self.ssh_key(caller)?;
        let folder = tempfile::tempdir()?;
        let [public_key, object, signature] =
            ["key", "object", "object.sig"].map(|it| folder.path().join(it));
        let mut keygen = self.programs.command(program)?;
        keygen.args(["-Y", "sign", "-n", "git", "-f"]);
        match key.strip_prefix("key::").or(key.starts_with("ssh-").then_some(&key)) {
            // The agent has the private half.
            Some(text) => {
                fs::write(&public_key, text)?;
                keygen.arg(public_key).arg("-U")
            }
            None => keygen.arg(self.programs.trusted_paths.path(&key)),
        };
        fs::write(&object, payload)?;
        let signed = self.programs.run(keygen.arg(object), program, b"", Some(caller))?;
        if signed.status != 0 {
            return Ok(GitReply::failure(format_args!(
                "{program} could not sign: {}",
                signed.stderr.trim()
            )));
        }
        Ok(GitReply::success(fs::read(signature)?))
    }

    fn ssh_key(&self, caller: &Channel) -> Result<String, AccessError> {
        const NAME: &str = "gpg.ssh.defaultKeyCommand";
        if let Some(key) = self.settings.any(KEY) {
            return Ok(key.into());
        }
        let no_key = || AccessError::Failed("signing".into(), "the user can set user.signingKey");
        let words =
            self.settings.own(&NAME.to_lowercase()).and_then(shlex::split).unwrap_or_default();
        let (program, args) = words.split_first().ok_or_else(no_key)?;
        let listed = self.programs.run(
            self.programs.command(program)?.args(args),
            NAME,
            b"",
            Some(caller),
        )?;
        let key = listed.stdout.lines().next().ok_or_else(no_key)?;
        Ok(format!("key::{}", key.trim_start_matches("key::")))
    }
}
