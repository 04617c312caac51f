//! Every released deployment, for `cargo clippy --test released-specs`. It is never linked.

use plimsoll_fixtures::deployments;

fn main() {
    _ = deployments!("../released/a8805ac/specs/every-key/deployment.plim":
        "toy" "toy_gpu"
    );
    _ = deployments!("../released/a8805ac/specs/glm-5-3/deployment.plim": "glm-5-3");
    _ = deployments!("../released/a8805ac/specs/llama/deployment.plim":
        "llama-1b" "llama-8b"
    );
    _ = deployments!("../released/a8805ac/specs/qwen3/deployment.plim":
        "chat" "chat_h100"
    );
    _ = deployments!("../released/a8805ac/specs/smollm2/deployment.plim":
        "chat" "chat_int8" "chat_h100" "chat_split"
    );
}
