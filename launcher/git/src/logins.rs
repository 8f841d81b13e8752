//! Reads the log-ins that the gateway adds to a request over HTTPS.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bulkhead_canonical::GitUrl;
use bulkhead_preset::GitSetting;
use bulkhead_proto::v1::{GitLogin, ReadGitLogin};
use bulkhead_proto::{Channel, lock};

use crate::GitAccess;
use bulkhead_preset::programs::AccessError;

/// Long enough for the requests of one fetch, and short enough to notice a new token.
const KEPT_FOR: Duration = Duration::from_secs(30);
/// It is asked last, for a user who has logged in to `gh` and has not told git. For any other host it would
/// give away an enterprise's token.
const GH_HELPER: (&str, &str) = ("credential.https://github.com.helper", "!gh auth git-credential");
const AUTHORIZATION: &str = "authorization";

/// The lock is held while a program runs, so the user is asked for one fingerprint or password at a time.
#[derive(Default)]
pub(crate) struct Logins(Mutex<HashMap<Purpose, (Instant, GitLogin)>>);

/// A remote, and the LFS operation if the log-in is for one.
type Purpose = (String, Option<String>);

impl GitAccess<'_> {
    pub(crate) fn login(
        &self,
        call: &ReadGitLogin,
        caller: &Channel,
    ) -> Result<GitLogin, AccessError> {
        let urls = self.urls();
        let urls = urls.iter().filter(|url| url.https_key() == call.remote);
        let url = urls.min_by_key(|url| url.is_ssh);
        if url.is_none() && !(call.remote.is_empty() && (self.granted)().gh) {
            return Err(AccessError::NotGranted);
        }
        let lfs_operation =
            call.lfs_operation.as_deref().filter(|_| url.is_some_and(|it| it.is_ssh));
        let key = (call.remote.clone(), lfs_operation.map(String::from));
        let mut kept = lock(&self.logins.0);
        kept.retain(|_, (read, _)| read.elapsed() < KEPT_FOR);
        if let Some((_, login)) = kept.get(&key) {
            return Ok(login.clone());
        }
        let login = match (url, lfs_operation) {
            (Some(url), Some(operation)) => self.lfs_login(url, operation, caller)?,
            (Some(url), None) => self.ask_helpers(url, caller)?,
            (None, _) => self.ask_gh(caller)?,
        };
        if !login.headers.is_empty() {
            kept.insert(key, (Instant::now(), login.clone()));
        }
        Ok(login)
    }

    /// Has git run the user's credential helpers. It sees no repository, and no config but the trusted settings.
    fn ask_helpers(&self, url: &GitUrl, caller: &Channel) -> Result<GitLogin, AccessError> {
        let own = self.settings.own.iter().map(|it| (it.key.as_str(), it.value.as_str()));
        let settings: Vec<_> = own.chain([GH_HELPER]).collect();
        for helper in self.helpers(&url.host) {
            self.check_command(first_word(helper), helper)?;
        }
        let mut git = self.programs.command("git")?;
        git.args(["credential", "fill"]).env("GIT_CONFIG_COUNT", settings.len().to_string());
        for (number, (key, value)) in settings.iter().enumerate() {
            git.env(format!("GIT_CONFIG_KEY_{number}"), key)
                .env(format!("GIT_CONFIG_VALUE_{number}"), value);
        }
        git.envs([
            ("GIT_CONFIG_GLOBAL", "/dev/null"),
            ("GIT_CONFIG_NOSYSTEM", "1"),
            ("GIT_TERMINAL_PROMPT", "0"),
        ]);
        let (user, address) = match &url.user {
            _ if url.is_ssh => {
                (String::new(), format!("{}/{}", url.host, url.path.trim_start_matches('/')))
            }
            user => {
                let user = user.as_ref().map(|user| format!("{user}@")).unwrap_or_default();
                (user, url.to_string().trim_start_matches("https://").into())
            }
        };
        let question = format!("url=https://{user}{address}\n\n");
        let filled = self.programs.run(
            &mut git,
            &self.helpers_name(&url.host),
            question.as_bytes(),
            Some(caller),
        )?;
        let field = |name: &str| filled.stdout.lines().find_map(|line| line.strip_prefix(name));
        // A token may stand alone in a URL.
        let lone_user = user.strip_suffix('@').map(|user| (user, ""));
        let Some((user, password)) = field("username=").zip(field("password=")).or(lone_user)
        else {
            return Ok(GitLogin::default());
        };
        let encoded = STANDARD.encode(format!("{user}:{password}"));
        let token = if matches!(password, "" | "x-oauth-basic") { user } else { password };
        Ok(GitLogin {
            headers: [(AUTHORIZATION.into(), format!("Basic {encoded}"))].into(),
            secrets: vec![encoded.trim_end_matches('=').into(), token.into()],
            ..GitLogin::default()
        })
    }

    fn helpers(&self, host: &str) -> impl Iterator<Item = &str> {
        let is_for_the_host =
            move |scope: &str| scope.is_empty() || scope.contains(host) || scope.contains('*');
        let scope = |it: &GitSetting| {
            it.key.strip_prefix("credential.")?.strip_suffix("helper").map(String::from)
        };
        let helpers = self
            .settings
            .own
            .iter()
            .filter(move |it| scope(it).is_some_and(|scope| is_for_the_host(&scope)));
        helpers
            .map(|it| it.value.trim_start_matches(['!', ' ']))
            .filter(|helper| !helper.is_empty())
    }

    fn helpers_name(&self, host: &str) -> String {
        let mut names: Vec<_> = self.helpers(host).map(first_word).collect();
        names.dedup();
        if names.is_empty() {
            "git's credential prompt or gh".into()
        } else {
            format!("git's credential helper `{}`", names.join("` or `"))
        }
    }

    fn ask_gh(&self, caller: &Channel) -> Result<GitLogin, AccessError> {
        let name = "`gh auth token`";
        let mut gh = self.programs.command("gh")?;
        let output = self.programs.run(
            gh.args(["auth", "token", "--hostname", "github.com"]),
            name,
            b"",
            Some(caller),
        )?;
        let token = output.stdout.trim();
        if output.status != 0 || token.is_empty() {
            return Err(AccessError::Failed(name.into(), "the user can run `gh auth login`"));
        }
        let headers = [(AUTHORIZATION.into(), format!("Bearer {token}"))].into();
        Ok(GitLogin { headers, secrets: vec![token.into()], ..GitLogin::default() })
    }
}

/// The rest of a helper's command may be a token.
fn first_word(helper: &str) -> &str {
    helper.split([' ', '=', '(']).next().unwrap_or_default()
}
