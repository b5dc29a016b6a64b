//! Downloads from Hugging Face, into the cache that its own tools use and by their variables.

use std::env;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, RequestBuilder};

use super::source::Download;
use crate::base::file::write_atomically;

/// The file that names the commit to take without a network.
const REFERENCE: &str = "refs/main";

/// A model at one commit.
pub(super) struct Repository {
    /// `None` without a network.
    client: Option<HubClient>,
    cache: PathBuf,
    commit: String,
}

struct HubClient {
    agent: Agent,
    /// That of the model.
    address: String,
    token: Option<String>,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn home() -> PathBuf {
    let caches = variable("XDG_CACHE_HOME").map(PathBuf::from);
    let caches = caches.unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache"));
    variable("HF_HOME").map_or(caches.join("huggingface"), PathBuf::from)
}

fn is_weights(name: &str) -> bool {
    name.ends_with(".safetensors") || name.ends_with(".gguf")
}

fn is_hash(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl HubClient {
    // The provider that rustls prefers has post-quantum key exchange, but takes minutes to build.
    #[allow(deprecated)]
    fn new(name: &str) -> Self {
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.parse().ok()).unwrap_or(30);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            // A redirect to another host must not get the token.
            .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(Duration::from_secs(10)))
            .timeout_recv_response(Some(Duration::from_secs(seconds)))
            .user_agent(concat!("nilgrad/", env!("CARGO_PKG_VERSION")));
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".to_owned());
        let token_file = variable("HF_TOKEN_PATH").map_or(home().join("token"), PathBuf::from);
        Self {
            agent: config.build().into(),
            address: format!("{}/{name}", endpoint.trim_end_matches('/')),
            token: variable("HF_TOKEN").or_else(|| fs::read_to_string(token_file).ok()),
        }
    }

    fn signed(&self, request: RequestBuilder<WithoutBody>) -> RequestBuilder<WithoutBody> {
        match &self.token {
            Some(token) => request.header("Authorization", format!("Bearer {}", token.trim())),
            None => request,
        }
    }

    /// The newest commit, as the answer for one of its files tells it. A large file's is a redirect to another host.
    fn newest_commit(&self, file: &str) -> Result<String> {
        let request = self.signed(self.agent.head(format!("{}/resolve/main/{file}", self.address)));
        let redirects = if file.ends_with(".json") { 5 } else { 0 };
        let response = request.config().max_redirects(redirects).build().call();
        let response = response.context("cannot reach Hugging Face")?;
        let commit = response.headers().get("x-repo-commit").and_then(|commit| commit.to_str().ok());
        let commit = commit.filter(|commit| is_hash(commit)).map(str::to_owned);
        commit.ok_or_else(|| refusal(response.status().as_u16(), file))
    }
}

fn refusal(status: u16, file: &str) -> anyhow::Error {
    let cause = match status {
        401 | 403 => "the model does not exist, or needs its terms accepted and a token in HF_TOKEN",
        404 => "there is no such model or file",
        _ => "try again later",
    };
    anyhow!("Hugging Face answers {status} for {file}: {cause}")
}

impl Repository {
    /// At its newest commit, or at the cache's if that cannot be asked. It should have this `file`.
    pub fn open(name: &str, file: &str) -> Result<Self> {
        let caches = variable("HF_HUB_CACHE").map_or(home().join("hub"), PathBuf::from);
        let cache = caches.join(format!("models--{}", name.replace('/', "--")));

        let is_offline = variable("HF_HUB_OFFLINE")
            .is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()));
        let client = HubClient::new(name);
        let newest =
            if is_offline { Err(anyhow!("HF_HUB_OFFLINE is set")) } else { client.newest_commit(file) };
        let known = fs::read_to_string(cache.join(REFERENCE)).ok().filter(|commit| is_hash(commit));
        match (newest, known) {
            (Ok(commit), _) => Ok(Self { client: Some(client), cache, commit }),
            (Err(_), Some(commit)) => Ok(Self { client: None, cache, commit }),
            (Err(error), None) => {
                Err(error.context("it is no folder here, and is not in Hugging Face's cache"))
            }
        }
    }

    pub fn snapshot(&self) -> PathBuf {
        self.cache.join("snapshots").join(&self.commit)
    }

    /// Puts a file into the snapshot, unless the model has no such file.
    pub fn fetch(&self, name: &str, report: &mut dyn FnMut(Download)) -> Result<()> {
        self.download(name, report)?;
        // An earlier commit serves without a network until this one has weights too.
        let reference = self.cache.join(REFERENCE);
        let known = fs::read_to_string(&reference).ok();
        let is_due = known.is_none() || is_weights(name) && self.snapshot().join(name).exists();
        if is_due && known.as_ref() != Some(&self.commit) {
            make_folder_of(&reference)?;
            write_atomically(&reference, self.commit.as_bytes())?;
        }
        Ok(())
    }

    /// A broken download goes on where it ended. Weights that another commit has too are taken from that.
    fn download(&self, name: &str, report: &mut dyn FnMut(Download)) -> Result<()> {
        let path = self.snapshot().join(name);
        let absence = self.cache.join(".no_exist").join(&self.commit).join(name);
        let Some(client) = self.client.as_ref().filter(|_| !path.exists() && !absence.exists()) else {
            return Ok(());
        };
        let address = format!("{}/resolve/{}/{name}", client.address, self.commit);
        let checksum = is_weights(name).then(|| client.checksum(&address)).flatten();
        let blob = checksum.map(|checksum| self.cache.join("blobs").join(checksum));
        make_folder_of(&path)?;
        if blob.as_ref().is_some_and(|blob| fs::hard_link(blob, &path).is_ok()) {
            return Ok(());
        }
        let draft = self.cache.join("blobs").join(format!("{}-{name}.incomplete", self.commit));
        make_folder_of(&draft)?;
        let mut file = File::options().create(true).append(true).open(&draft)?;
        // Several processes may want it at once. A file system without locks is no reason to refuse.
        file.lock().ok();
        if path.exists() {
            return Ok(());
        }
        if client
            .append(&address, &mut file, name, report)
            .with_context(|| format!("cannot download {name}"))?
        {
            blob.map(|blob| fs::hard_link(&draft, blob));
            return Ok(fs::rename(draft, path)?);
        }
        fs::remove_file(draft).ok();
        make_folder_of(&absence)?;
        Ok(fs::write(absence, [])?)
    }
}

impl HubClient {
    /// That of a large file, by which the cache knows it.
    fn checksum(&self, address: &str) -> Option<String> {
        let response = self.signed(self.agent.head(address)).config().max_redirects(0).build().call().ok()?;
        let tag = response.headers().get("x-linked-etag")?.to_str().ok()?.trim_matches('"');
        is_hash(tag).then(|| tag.to_owned())
    }

    /// Completes a file, and says whether the server has it.
    fn append(
        &self,
        address: &str,
        file: &mut File,
        name: &str,
        report: &mut dyn FnMut(Download),
    ) -> Result<bool> {
        let mut done = file.metadata()?.len();
        let request = self.signed(self.agent.get(address));
        let request = if done > 0 { request.header("Range", format!("bytes={done}-")) } else { request };
        let mut response = request.call()?;
        match response.status().as_u16() {
            206 => {}
            200 => {
                file.set_len(0)?;
                done = 0;
            }
            404 => return Ok(false),
            416 if done > 0 => {
                file.set_len(0)?;
                return self.append(address, file, name, report);
            }
            status => bail!(refusal(status, name)),
        }
        let size = response.body().content_length().map(|rest| done + rest);
        let mut body = response.body_mut().as_reader();
        let mut buffer = vec![0; 1 << 20];
        while let count @ 1.. = body.read(&mut buffer)? {
            file.write_all(&buffer[..count])?;
            done += count as u64;
            report(Download { file: name, done, size });
        }
        ensure!(size.is_none_or(|size| size == done), "it broke off; the same command goes on with it");
        file.sync_all()?;
        Ok(true)
    }
}

fn make_folder_of(path: &Path) -> Result<()> {
    Ok(crate::data::make_folder(path.parent().unwrap_or(path))?)
}
