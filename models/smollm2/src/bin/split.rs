plimsoll::main!("deployment.plim", "chat_split");
