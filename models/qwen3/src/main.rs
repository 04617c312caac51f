plimsoll::main!("deployment.plim", "chat");
