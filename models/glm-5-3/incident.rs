plimsoll::main!("incident.plim");
