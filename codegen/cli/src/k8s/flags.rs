//! Flags' values. None that passes can change a manifest's shape, or be expanded by Kubernetes.

use std::net::IpAddr;

fn is_label(text: &str) -> bool {
    let is_part =
        |found: char| found.is_ascii_lowercase() || found.is_ascii_digit() || found == '-';
    !text.is_empty() && text.chars().all(is_part) && text.trim_matches('-') == text
}

pub(super) fn label(text: &str) -> Result<String, &'static str> {
    let error = "expected at most 63 lower-case letters, digits and inner dashes";
    (is_label(text) && text.len() <= 63).then(|| text.into()).ok_or(error)
}

pub(super) fn object_name(text: &str) -> Result<String, &'static str> {
    let error = "expected at most 253 lower-case letters, digits, and inner dashes and dots";
    (text.split('.').all(is_label) && text.len() <= 253).then(|| text.into()).ok_or(error)
}

pub(super) fn image(text: &str) -> Result<String, &'static str> {
    let is_valid = text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.chars().all(|found| found.is_ascii_alphanumeric() || "._-/:@".contains(found));
    is_valid
        .then(|| text.into())
        .ok_or("expected an image reference such as REGISTRY/NAME@sha256:HEX")
}

pub(super) fn cidr(text: &str) -> Result<String, &'static str> {
    let error = "expected an address and a prefix length, such as 10.0.0.1/32";
    let (address, prefix) = text.split_once('/').ok_or(error)?;
    let (address, prefix): (IpAddr, u8) =
        address.parse().ok().zip(prefix.parse().ok()).ok_or(error)?;
    let bits = if address.is_ipv4() { 32 } else { 128 };
    (prefix <= bits).then(|| format!("{address}/{prefix}")).ok_or(error)
}

pub(super) fn digest(text: &str) -> Result<String, &'static str> {
    let text = text.trim().to_lowercase();
    let parts = text.strip_prefix("blake3:").unwrap_or(&text);
    let is_whole = parts.splitn(2, '+').all(|part| blake3::Hash::from_hex(part).is_ok());
    is_whole.then(|| format!("blake3:{parts}")).ok_or("expected the digest that `fetch` printed")
}

pub(super) fn node_label(text: &str) -> Result<(String, String), &'static str> {
    let error = "expected a node's label, such as example.com/card=h100";
    let is_word = |word: &str| {
        let inner = word.trim_matches(['-', '_', '.']);
        let is_part = |found: char| found.is_ascii_alphanumeric() || "-_.".contains(found);
        (1..=63).contains(&word.len()) && inner == word && word.chars().all(is_part)
    };
    let (key, value) = text.split_once('=').ok_or(error)?;
    let is_key = match key.split_once('/') {
        Some((prefix, name)) => object_name(prefix).is_ok() && is_word(name),
        None => is_word(key),
    };
    (is_key && is_word(value)).then(|| (key.into(), value.into())).ok_or(error)
}
