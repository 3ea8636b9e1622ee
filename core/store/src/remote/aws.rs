//! S3's settings: from the environment, and else from the profile in `~/.aws`, which the client does not read.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;

use ini::Ini;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key, resolve_bucket_region};

use super::connect::{check_setting, options, retries, settings};
use super::{variable, wait};

const CREDENTIALS: [Key; 3] = [Key::AccessKeyId, Key::SecretAccessKey, Key::Token];
/// A profile with one of these gets its keys by running a program or by signing in.
const INDIRECT: &[&str] = &["credential_process", "role_arn", "sso_session", "sso_start_url", "login_session"];

pub fn builder(bucket: &str) -> io::Result<AmazonS3Builder> {
    let mut chosen: HashMap<Key, String> = settings("AWS_")?.into_iter().collect();
    if let Some(region) = chosen.remove(&Key::DefaultRegion) {
        chosen.entry(Key::Region).or_insert(region);
    }
    let has_own =
        [Key::AccessKeyId, Key::WebIdentityTokenFile, Key::SkipSignature].iter().any(|it| chosen.contains_key(it));
    let named = variable("AWS_PROFILE");
    let name = named.as_deref().unwrap_or("default");
    let profile = profile(name)?;
    for (setting, value) in &profile {
        let is_wanted = |key: &Key| [Key::Region, Key::Endpoint].contains(key) || CREDENTIALS.contains(key) && !has_own;
        if let Some(key) = setting.parse().ok().filter(is_wanted) {
            check_setting(&format!("{setting} of the AWS profile {name}"), value)?;
            chosen.entry(key).or_insert_with(|| value.clone());
        }
    }
    // Going on would use the machine's role in place of the one that was asked for.
    if !has_own && (INDIRECT.iter().any(|it| profile.contains_key(*it)) || named.is_some() && profile.is_empty()) {
        let cure = r#"run `eval "$(aws configure export-credentials --format env)"` first"#;
        return Err(io::Error::other(format!("the AWS profile {name} holds no keys of its own; {cure}")));
    }
    let has_source = [Key::AccessKeyId, Key::ContainerCredentialsRelativeUri, Key::ContainerCredentialsFullUri];
    let has_no_role = variable("AWS_EC2_METADATA_DISABLED").is_some_and(|it| it.eq_ignore_ascii_case("true"));
    if has_no_role && !has_own && !has_source.iter().any(|key| chosen.contains_key(key)) {
        return Err(io::Error::other("there are no credentials; set AWS_ACCESS_KEY_ID and its secret, or AWS_PROFILE"));
    }
    // A bucket may be in any region, whichever the user's own is, and S3 does not redirect.
    if ![Key::Endpoint, Key::S3Endpoint].iter().any(|key| chosen.contains_key(key)) {
        chosen.extend(wait(resolve_bucket_region(bucket, &options())).ok().map(|region| (Key::Region, region)));
    }
    let plain = AmazonS3Builder::new().with_client_options(options()).with_retry(retries());
    Ok(chosen.into_iter().fold(plain, |it, (key, value)| it.with_config(key, value)).with_bucket_name(bucket))
}

fn profile(name: &str) -> io::Result<HashMap<String, String>> {
    let in_config = if name == "default" { name.to_owned() } else { format!("profile {name}") };
    let mut found = HashMap::new();
    for (setting, file, section) in
        [("AWS_CONFIG_FILE", "config", in_config.as_str()), ("AWS_SHARED_CREDENTIALS_FILE", "credentials", name)]
    {
        let path = variable(setting).map(PathBuf::from).or_else(|| Some(dirs::home_dir()?.join(".aws").join(file)));
        let Some(path) = path.filter(|path| path.is_file()) else { continue };
        let failed = |error| io::Error::other(format!("{} cannot be read: {error}", path.display()));
        let read = Ini::load_from_file_noescape(&path).map_err(failed)?;
        let entries = read.section_all(Some(section)).flat_map(|section| section.iter());
        found.extend(
            entries.filter(|(_, value)| !value.is_empty()).map(|(key, it)| (key.to_lowercase(), it.to_owned())),
        );
    }
    Ok(found)
}
