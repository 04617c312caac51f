plimsoll::main!("deployment.plim", "chat_h100");
