//! `[network] upstream_proxy`. A proxy's URL may hold a password, so no refusal here repeats one.

use std::fmt;

use bulkhead_proto::v1::egress_setup::Proxy;
use http::Uri;

use crate::document::Table;
use crate::error::Diagnostic;

const URL_FIX: &str = "write \"http://proxy.example.com:3128\", with `user:password@` before the host if it needs that";

#[derive(Clone, Default)]
pub(crate) struct ProxySetting {
    source: ProxySource,
    except: Vec<String>,
}

#[derive(Clone, Default)]
enum ProxySource {
    /// The operator's own proxy variables.
    #[default]
    HostVariables,
    Off,
    Url(String),
    Variable(String),
}

impl fmt::Debug for ProxySetting {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("ProxySetting").finish_non_exhaustive()
    }
}

pub(crate) fn read(network: &Table<'_>) -> Result<ProxySetting, Diagnostic> {
    let Some(entry) = network.get("upstream_proxy") else { return Ok(ProxySetting::default()) };
    if let Ok(is_on) = entry.flag() {
        let source = if is_on { ProxySource::HostVariables } else { ProxySource::Off };
        return Ok(ProxySetting { source, except: Vec::new() });
    }
    let (url, except) = if entry.is_table() {
        let table = entry.table()?;
        table.allow_only(&["url", "except"])?;
        (table.text("url")?, table.texts("except")?)
    } else {
        (Some(entry.text()?), Vec::new())
    };
    let source = match url {
        None => ProxySource::HostVariables,
        Some(url) => match url.value.strip_prefix("env://") {
            Some(name) => ProxySource::Variable(name.into()),
            None => ProxySource::Url(
                check_url("`upstream_proxy`", url.value)
                    .map_err(|diagnostic| diagnostic.at(&url.span))?,
            ),
        },
    };
    Ok(ProxySetting { source, except: except.iter().map(|text| text.value.into()).collect() })
}

/// Checks a proxy's URL and returns it with its scheme. As in curl, the default scheme is
/// `http://`.
fn check_url(subject: &str, url: &str) -> Result<String, Diagnostic> {
    let url =
        if url.contains("://") { url.trim().to_owned() } else { format!("http://{}", url.trim()) };
    let is_valid = |uri: Uri| {
        let after_user =
            uri.authority().and_then(|authority| authority.as_str().rsplit('@').next());
        matches!(uri.scheme_str(), Some("http" | "https"))
            && uri.path_and_query().is_none_or(|path| path == "/")
            && after_user.is_some_and(|rest| bulkhead_canonical::split_authority(rest).is_ok())
    };
    if url.parse().is_ok_and(is_valid) {
        return Ok(url);
    }
    Err(Diagnostic::new(
        format!("{subject} is not the http:// or https:// URL of a proxy"),
        URL_FIX,
    ))
}

impl crate::Config {
    /// Whether the config itself names a proxy, and does not only follow the operator's variables.
    pub fn names_an_upstream_proxy(&self) -> bool {
        matches!(self.network.upstream_proxy.source, ProxySource::Url(_) | ProxySource::Variable(_))
    }
}

impl ProxySetting {
    pub(crate) fn resolve(
        &self,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Proxy, Diagnostic> {
        let first_set = |names: &[&'static str]| {
            let set = |name: &&'static str| {
                Some((*name, variable(name).filter(|text| !text.trim().is_empty())?))
            };
            names.iter().find_map(set)
        };
        let from_host_variables = |names: [&'static str; 2]| match first_set(
            &[names, ["all_proxy", "ALL_PROXY"]].concat(),
        ) {
            None => Ok(String::new()),
            Some((name, url)) => check_url(name, &url).map_err(|_| {
                let cause = format!("your {name} is not the http:// or https:// URL of a proxy");
                Diagnostic::new(
                    cause,
                    "correct it, or set `[network] upstream_proxy` to a URL or to false",
                )
            }),
        };
        let mut except = self.except.clone();
        let [http, https] = match &self.source {
            ProxySource::Off => Default::default(),
            ProxySource::Url(url) => [url.clone(), url.clone()],
            ProxySource::Variable(name) => {
                let url = check_url(
                    &format!("the variable {name}"),
                    &variable(name).unwrap_or_default(),
                )?;
                [url.clone(), url]
            }
            ProxySource::HostVariables => {
                except.extend(first_set(&["no_proxy", "NO_PROXY"]).map(|(_, list)| list));
                [
                    from_host_variables(["http_proxy", "HTTP_PROXY"])?,
                    from_host_variables(["https_proxy", "HTTPS_PROXY"])?,
                ]
            }
        };
        Ok(Proxy { http, https, except: except.join(",").to_ascii_lowercase().replace("*.", ".") })
    }
}
