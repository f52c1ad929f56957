//! Making text from a snapshot or a sandbox safe to show.

/// Whether a character could drive a terminal, or disguise the text around it.
pub fn is_unprintable(c: char) -> bool {
    (c.is_control() && c != '\n') || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// For text that may come from a snapshot or a sandbox.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if is_unprintable(c) { c.escape_default().to_string() } else { c.into() }).collect()
}

/// JSON that a terminal can show, too. Such characters occur only inside its strings.
pub fn printable_json(json: &str) -> String {
    json.chars().map(|c| if is_unprintable(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() }).collect()
}
