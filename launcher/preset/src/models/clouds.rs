//! Bedrock and Vertex, which take the operator's credentials for the whole cloud. Those go only to the models' routes.

use std::time::Duration;

use bulkhead_config::{SecretCommand, SecretSource};

use super::{Credential, ModelFinder};
use crate::catalog::{Cloud, Provider};
use crate::contents::Entry;
use crate::host_files::variable;
use crate::rules::Server;
use crate::{Result, aws, quoting};

const PRINT_GOOGLE_TOKEN: [&str; 4] =
    ["gcloud", "auth", "application-default", "print-access-token"];
/// A token lasts an hour.
const GOOGLE_TOKEN_KEPT_FOR: Duration = Duration::from_secs(30 * 60);
const AWS_KEY: &str = "AWS_ACCESS_KEY_ID";
const VERTEX_PROJECT: &str = "ANTHROPIC_VERTEX_PROJECT_ID";

impl ModelFinder<'_> {
    pub(super) fn default_url(&self, provider: &Provider) -> String {
        match (provider.cloud, self.region(provider).as_str()) {
            (Some(Cloud::Google), "global") => "https://aiplatform.googleapis.com/v1".into(),
            (Some(Cloud::Google), area @ ("eu" | "us")) => {
                format!("https://aiplatform.{area}.rep.googleapis.com/v1")
            }
            (Some(Cloud::Google), region) => {
                format!("https://{region}-aiplatform.googleapis.com/v1")
            }
            (_, region) => {
                quoting::expand(&provider.url, |_| Some(region.into())).unwrap_or_default()
            }
        }
    }

    pub(super) fn add_cloud_variables(&mut self, provider: &Provider) {
        if provider.cloud == Some(Cloud::Aws) {
            let region = self.region(provider);
            self.overlay.env.extend(
                ["AWS_REGION", "AWS_DEFAULT_REGION"].map(|name| (name.into(), region.clone())),
            );
            // No box reaches the metadata service.
            self.overlay.env.insert("AWS_EC2_METADATA_DISABLED".into(), "true".into());
        }
    }

    pub(super) fn cloud_credential(
        &mut self,
        cloud: Cloud,
        provider: &Provider,
        server: &Server,
    ) -> Result<Option<Credential>> {
        match cloud {
            // The SDK, outside the box, would not see them, and would sign as someone else.
            Cloud::Aws if self.inputs.variables.get(AWS_KEY) != variable(AWS_KEY) => {
                Err(format!("{AWS_KEY} is in the agent's settings, which the box can read; move those keys to a profile in ~/.aws").into())
            }
            Cloud::Aws => Ok(self.aws_credential(provider, server)),
            Cloud::Google => self.google_credential(provider, server).map(Some),
        }
    }

    fn aws_credential(&mut self, provider: &Provider, server: &Server) -> Option<Credential> {
        let variables = self.inputs.variables;
        let has_default = aws::has_profile(self.inputs.trusted_paths.host_env, "default");
        let has_keys = variables.get(AWS_KEY).is_some();
        let profile =
            variables.get("AWS_PROFILE").or((has_default && !has_keys).then(|| "default".into()));
        // The default chain ends at the metadata service, so it is tried only for an agent that is switched to AWS.
        if profile.is_none() && !has_keys && provider.switch.is_none() {
            return None;
        }
        let mut credential =
            Credential::new("AWS_SECRET_ACCESS_KEY".into(), None, SecretSource::Aws { profile });
        if let Some(state) = self.inputs.state.filter(|_| provider.switch.is_some()) {
            // The box has no profiles, and an agent that is told of one does not take the placeholders.
            let pointer = state.data.env.as_ref().map(|table| format!("{table}/AWS_PROFILE"));
            if let Some((pointer, file)) = pointer
                .filter(|it| state.settings.pointer(it).is_some())
                .zip(state.data.settings.last())
            {
                let keys = pointer.split('/').skip(1).map(Into::into).collect();
                self.substitutions.stand_ins.push(Entry {
                    file: file.clone(),
                    keys,
                    value: Some("".into()),
                });
            }
            // The agent asks which models the account has.
            let listing = format!(
                "https://bedrock.{}.amazonaws.com/inference-profiles",
                self.region(provider)
            );
            credential.only_for =
                [server.below("/model"), Server::of(&listing)].into_iter().flatten().collect();
        }
        Some(credential)
    }

    /// The agent is told that a gateway signs for it, and sends the placeholder there as a token.
    fn google_credential(&mut self, provider: &Provider, server: &Server) -> Result<Credential> {
        let project = self.inputs.variables.get(VERTEX_PROJECT);
        let path = project.map(|project| {
            format!("/projects/{project}/locations/{}/publishers", self.region(provider))
        });
        let (Some(models), Some((switch, key))) =
            (path.and_then(|path| server.below(&path)), &provider.gateway)
        else {
            return Err(format!("Vertex needs a project; set {VERTEX_PROJECT} to its id").into());
        };
        self.overlay.env.insert(switch.clone(), "1".into());
        let command = SecretCommand {
            name: format!("`{}`", PRINT_GOOGLE_TOKEN.join(" ")),
            words: PRINT_GOOGLE_TOKEN.map(Into::into).into(),
            files: self.inputs.trusted_paths.files_named_in(PRINT_GOOGLE_TOKEN[0]),
            field: None,
            variables: vec!["*".into()],
            lasts: Some(GOOGLE_TOKEN_KEPT_FOR),
        };
        Ok(Credential {
            only_for: vec![models],
            ..Credential::new(key.variable.clone(), None, SecretSource::Command(command))
        })
    }

    fn region(&self, provider: &Provider) -> String {
        let variables = self.inputs.variables;
        let of_profile = || {
            let profile = variables.get("AWS_PROFILE").unwrap_or_else(|| "default".into());
            aws::setting(self.inputs.trusted_paths, &profile, "region")
        };
        let region = match provider.cloud {
            Some(Cloud::Aws) => variables
                .get("AWS_REGION")
                .or_else(|| variables.get("AWS_DEFAULT_REGION"))
                .or_else(of_profile),
            Some(Cloud::Google) => variables.get("CLOUD_ML_REGION"),
            None => None,
        };
        region.unwrap_or_else(|| provider.default_region.clone())
    }
}
