//! Gets AWS keys through the SDK's own providers: static keys, SSO, roles, web identity and `credential_process`.

use std::error::Error;

use aws_config::default_provider::credentials::DefaultCredentialsChain;
use aws_config::environment::EnvironmentVariableRegionProvider;
use aws_config::meta::region::{ProvideRegion, RegionProviderChain};
use aws_config::profile::{ProfileFileCredentialsProvider, ProfileFileRegionProvider};
use aws_config::provider_config::ProviderConfig;
use aws_config::{BehaviorVersion, Region};
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{self, ProvideCredentials};
use aws_runtime::env_config::file::{EnvConfigFileKind, EnvConfigFiles};
use aws_smithy_runtime_api::client::http::{
    HttpConnector, HttpConnectorFuture, SharedHttpConnector, http_client_fn,
};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_runtime_api::client::result::ConnectorError;
use bulkhead_config::fetch::{Answer, Fetched};

use crate::client::Client;

/// Where STS is asked if nothing names a region.
const DEFAULT_REGION: Region = Region::from_static("us-east-1");

/// With no profile, the default chain, which starts with the environment's keys.
pub(crate) fn keys(
    profile: Option<&str>,
    config: &str,
    credentials: &str,
    client: Client,
) -> Answer {
    let files = EnvConfigFiles::builder()
        .with_contents(EnvConfigFileKind::Config, config)
        .with_contents(EnvConfigFileKind::Credentials, credentials)
        .build();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let keys =
        runtime.map_err(|error| error.to_string())?.block_on(provide(profile, files, client));
    let keys = keys.map_err(|error| explain(profile, &error))?;
    Ok(Fetched {
        text: keys.secret_access_key().into(),
        aws_key_id: keys.access_key_id().into(),
        aws_session_token: keys.session_token().map(Into::into),
        expires: keys.expiry(),
    })
}

async fn provide(profile: Option<&str>, files: EnvConfigFiles, client: Client) -> provider::Result {
    let mut of_profile = ProfileFileRegionProvider::builder().profile_files(files.clone());
    if let Some(name) = profile {
        of_profile = of_profile.profile_name(name);
    }
    let regions = RegionProviderChain::first_try(EnvironmentVariableRegionProvider::new());
    let region =
        ProvideRegion::region(&regions.or_else(of_profile.build())).await.unwrap_or(DEFAULT_REGION);
    let config = ProviderConfig::without_region()
        .with_region(Some(region.clone()))
        .with_behavior_version(Some(BehaviorVersion::latest()))
        .with_http_client(http_client_fn(move |_, _| SharedHttpConnector::new(client.clone())));
    match profile {
        Some(name) => {
            let builder = ProfileFileCredentialsProvider::builder().configure(&config);
            builder.profile_name(name).profile_files(files).build().provide_credentials().await
        }
        None => {
            DefaultCredentialsChain::builder()
                .configure(config)
                .region(region)
                .build()
                .await
                .provide_credentials()
                .await
        }
    }
}

/// The SDK's own words are used only for a wrong setting. Elsewhere they may quote a program's output.
fn explain(profile: Option<&str>, error: &CredentialsError) -> String {
    let subject =
        profile.map_or("AWS's default chain".into(), |name| format!("the AWS profile {name}"));
    let flag = profile.map(|name| format!(" --profile {name}")).unwrap_or_default();
    match (error, error.source()) {
        (CredentialsError::CredentialsNotLoaded(_), _) => {
            format!("{subject} has no keys; run `aws configure{flag}`")
        }
        (CredentialsError::InvalidConfiguration(_), Some(cause)) => {
            format!(
                "{subject} is not usable; correct it in ~/.aws. {}",
                cause.to_string().replace('\n', " ")
            )
        }
        _ => format!(
            "{subject} gave no keys. If its session has ended, run `aws sso login{flag}` outside the box. \
             `aws sts get-caller-identity{flag}` shows any other cause"
        ),
    }
}

impl HttpConnector for Client {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let send = || -> Result<HttpResponse, Box<dyn Error + Send + Sync>> {
            let request =
                request.try_into_http1x()?.map(|body| body.bytes().unwrap_or_default().to_vec());
            Ok(self.send(request)?.map(Into::into).try_into()?)
        };
        HttpConnectorFuture::ready(send().map_err(ConnectorError::io))
    }
}
