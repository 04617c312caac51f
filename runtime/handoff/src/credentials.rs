//! A worker's secrets: mutual TLS, and the ticket keys.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{
    WebPkiSupportedAlgorithms, ring, verify_tls12_signature, verify_tls13_signature,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme};
use tokio_rustls::TlsAcceptor;
use tonic::transport::{ClientTlsConfig, Endpoint, Identity};

use crate::CredentialError;
use crate::ticket::TicketKeys;

/// Which end of a hand-off a worker is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Prefill,
    Decode,
}

/// The contents of a worker's four files.
#[derive(Clone, Copy)]
pub struct Files<'a> {
    pub ca: &'a [u8],
    pub certificate: &'a [u8],
    pub key: &'a [u8],
    pub ticket_keys: &'a str,
}

/// Checked secrets. Each connection and ticket uses the latest, so they can be replaced at any time.
pub struct Credentials {
    pub(crate) tickets: TicketKeys,
    pub(crate) acceptor: TlsAcceptor,
    identity: Identity,
    verifier: Arc<SignedByCa>,
}

impl Credentials {
    /// Refuses a certificate that a peer with the same CA would refuse in this role.
    pub fn new(files: Files, role: Role) -> Result<Credentials, CredentialError> {
        fn refused<E: ToString>(what: &'static str) -> impl Fn(E) -> CredentialError {
            move |why| CredentialError::Tls { what, why: why.to_string() }
        }
        let certificates = |pem, what| {
            let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
            found.ok().filter(|found| !found.is_empty()).ok_or(CredentialError::Pem(what))
        };
        let mut roots = RootCertStore::empty();
        for root in certificates(files.ca, "CA")? {
            roots.add(root).map_err(refused("CA is unusable"))?;
        }
        let chain = certificates(files.certificate, "certificate")?;
        let key =
            PrivateKeyDer::from_pem_slice(files.key).map_err(|_| CredentialError::Pem("key"))?;

        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds quickly")]
        let (roots, provider) = (Arc::new(roots), Arc::new(ring::default_provider()));
        let algorithms = provider.signature_verification_algorithms;
        let clients = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
        let clients = clients.build().map_err(refused("CA is unusable"))?;
        let verifier = Arc::new(SignedByCa { roots, algorithms });
        let accepted = match role {
            Role::Prefill => verifier.check(&chain[0], &chain[1..], UnixTime::now()),
            Role::Decode => {
                clients.verify_client_cert(&chain[0], &chain[1..], UnixTime::now()).map(drop)
            }
        };
        accepted.map_err(refused("certificate would be refused by a peer with this CA"))?;

        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])
            .and_then(|server| {
                server.with_client_cert_verifier(clients).with_single_cert(chain, key)
            })
            .map_err(refused("key does not go with the certificate"))?;
        server.alpn_protocols = vec![b"h2".to_vec()];
        Ok(Credentials {
            tickets: TicketKeys::parse(files.ticket_keys)?,
            acceptor: Arc::new(server).into(),
            identity: Identity::from_pem(files.certificate, files.key),
            verifier,
        })
    }

    pub(crate) fn secure(&self, endpoint: Endpoint) -> Result<Endpoint, tonic::transport::Error> {
        let config = ClientTlsConfig::new().identity(self.identity.clone()).domain_name("plimsoll");
        endpoint.tls_config_with_verifier(config, self.verifier.clone())
    }
}

/// Accepts any server that the hand-off CA signed, whatever its name. Pods' addresses change, and
/// the one to connect to comes from an authenticated ticket, so the CA alone says who is a worker.
#[derive(Debug)]
struct SignedByCa {
    roots: Arc<RootCertStore>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl SignedByCa {
    fn check(
        &self,
        leaf: &CertificateDer,
        chain: &[CertificateDer],
        now: UnixTime,
    ) -> Result<(), rustls::Error> {
        let (leaf, all) = (ParsedCertificate::try_from(leaf)?, self.algorithms.all);
        rustls::client::verify_server_cert_signed_by_trust_anchor(
            &leaf,
            &self.roots,
            chain,
            now,
            all,
        )
    }
}

impl ServerCertVerifier for SignedByCa {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        chain: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.check(leaf, chain, now).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, leaf, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, leaf, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
