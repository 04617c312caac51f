plimsoll::main!("deployment.plim", "llama-8b");
