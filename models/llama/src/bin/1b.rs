plimsoll::main!("deployment.plim", "llama-1b");
