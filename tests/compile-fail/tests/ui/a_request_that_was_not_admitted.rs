use plimsoll_engine::{Engine, Request, Sink, Tenant};

fn skip_admission(engine: Engine, request: Request, sink: impl Sink + 'static) {
    engine.submit(request, sink);
}

fn ignore_the_rejection(engine: Engine, tenant: Tenant, request: Request, sink: impl Sink + 'static) {
    engine.submit(engine.admit(&tenant, vec![request]), sink);
}

fn main() {}
