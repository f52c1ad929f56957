//! The words of a failed cuda-checkpoint, which runsc buries in quotes within a longer message.

use anyhow::{Error, anyhow};

/// `step` is what has failed. Other errors are returned as they are.
pub fn explain(error: Error, step: &str) -> Error {
    let unquote = |text: &str| serde_json::Deserializer::from_str(text).into_iter::<String>().next()?.ok();
    let text = error.to_string();
    let outputs: Vec<_> = text.split("; output: ").skip(1).filter_map(unquote).collect();
    let lines: Vec<_> = outputs.iter().flat_map(|output| output.lines()).filter(|line| !line.is_empty()).collect();
    if lines.is_empty() || !text.contains("cuda-checkpoint --toggle") {
        return error;
    }
    anyhow!("{step}: {}", lines.join("\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_toggles_output_is_taken_out() {
        let text = r#"runsc: checkpoint failed: "cuda-checkpoint --toggle for PID 7 in container \"a\"" failed with exit status 1; output: "Could not \"lock\"\n"
"cuda-checkpoint --toggle for PID 9 in container \"a\"" failed with exit status 1; output: "Left running\n""#;
        assert_eq!(explain(anyhow!(text), "it failed").to_string(), "it failed: Could not \"lock\"\nLeft running");
        assert_eq!(explain(anyhow!("disk full"), "it failed").to_string(), "disk full");
    }
}
