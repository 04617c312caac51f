plimsoll::main!("deployment.plim", "chat_int8");
