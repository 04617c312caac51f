plimsoll::main!("deployment.plim");
