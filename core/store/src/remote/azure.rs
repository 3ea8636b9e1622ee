//! Azure's settings, also under the names that its own tools use, which the client does not read.

use std::io;

use object_store::azure::{AzureConfigKey as Key, MicrosoftAzureBuilder};

use super::connect::{check_setting, options, retries, settings};
use super::variable;

const CONNECTION: &str = "AZURE_STORAGE_CONNECTION_STRING";
const VARIABLES: [(&str, Key); 2] =
    [("AZURE_STORAGE_ACCOUNT", Key::AccountName), ("AZURE_STORAGE_KEY", Key::AccessKey)];

pub fn builder(container: &str) -> io::Result<MicrosoftAzureBuilder> {
    let mut chosen = variable(CONNECTION).map_or(Ok(Vec::new()), |text| connection(&text))?;
    for (name, key, value) in VARIABLES.into_iter().filter_map(|(name, key)| Some((name, key, variable(name)?))) {
        check_setting(&format!("{name} ({})", key.as_ref()), &value)?;
        chosen.push((key, value));
    }
    chosen.extend(settings("AZURE_")?);
    let plain = MicrosoftAzureBuilder::from_env().with_client_options(options()).with_retry(retries());
    Ok(chosen.into_iter().fold(plain, |it, (key, value)| it.with_config(key, value)).with_container_name(container))
}

/// Reads `AccountName=NAME;AccountKey=KEY;...`.
fn connection(text: &str) -> io::Result<Vec<(Key, String)>> {
    let fields: Vec<_> = text.split(';').filter_map(|field| field.trim().split_once('=')).collect();
    let field = |name: &str| fields.iter().find(|it| it.0.eq_ignore_ascii_case(name)).map(|it| it.1.to_owned());
    let in_its_cloud = || Some(format!("https://{}.blob.{}", field("AccountName")?, field("EndpointSuffix")?));
    let endpoint = field("BlobEndpoint").map(|url| url.trim_end_matches('/').to_owned()).or_else(in_its_cloud);
    // A signature comes with no account's name. The client asks for one, and uses it only to find the endpoint.
    let account = field("AccountName").or(endpoint.as_ref().map(|_| "unnamed".to_owned()));
    if account.is_none() {
        return Err(io::Error::other(format!(
            "{CONNECTION} has no AccountName or BlobEndpoint; copy it again, in quotes"
        )));
    }
    let all = [
        (Key::AccountName, account),
        (Key::Endpoint, endpoint),
        (Key::AccessKey, field("AccountKey")),
        (Key::SasKey, field("SharedAccessSignature")),
    ];
    let checked = |(key, value): (Key, String)| {
        check_setting(&format!("{} in {CONNECTION}", key.as_ref()), &value).map(|()| (key, value))
    };
    all.into_iter().filter_map(|(key, value)| Some((key, value?))).map(checked).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_string_gives_its_account_endpoint_and_secret() {
        let read = |text| connection(text).map(|all| Vec::from_iter(all.into_iter().map(|(_, value)| value)));
        let keyed = "DefaultEndpointsProtocol=https;AccountName=team;AccountKey=a2V5==;EndpointSuffix=example.net";
        assert_eq!(read(keyed).unwrap(), ["team", "https://team.blob.example.net", "a2V5=="]);
        let signed = "BlobEndpoint=https://example.net/; SharedAccessSignature=sv=1&sig=a%3D;";
        assert_eq!(read(signed).unwrap(), ["unnamed", "https://example.net", "sv=1&sig=a%3D"]);
        // The shell ends an unquoted one at its first semicolon.
        assert!(read("DefaultEndpointsProtocol=https").unwrap_err().to_string().contains("in quotes"));
    }
}
