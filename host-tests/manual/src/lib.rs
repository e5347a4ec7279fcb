//! Puts the manual's Rust blocks into tests, exactly as they are printed.
//!
//! A doctest would need hidden lines, which show wherever the pages are read as plain Markdown.

use std::fs;
use std::path::{Path, PathBuf};

use proc_macro::TokenStream;

/// `block!("docs/channel.md", "Channel::open")` expands to the one Rust block of that page which
/// contains those words. It sees the names around it, and its own can be used after it.
#[proc_macro]
pub fn block(arguments: TokenStream) -> TokenStream {
    let expand = |arguments: &str| {
        let (page, words) = two_strings(arguments).ok_or("expected a page and some words")?;
        let (path, block) = (root().join(page), find(page, words)?);
        // Including the page has cargo build the test again when it changes.
        let code = format!("const _: &str = include_str!({path:?});\n{}", block.code);
        code.parse()
            .map_err(|error| format!("{page}:{}: {error}", block.line))
    };
    expand(&arguments.to_string()).unwrap_or_else(|error: String| panic!("{error}"))
}

#[derive(Debug, PartialEq)]
struct Block {
    /// That of its opening fence.
    line: usize,
    code: String,
}

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

fn two_strings(text: &str) -> Option<(&str, &str)> {
    let mut strings = text.split('"').skip(1).step_by(2);
    strings.next().zip(strings.next())
}

fn find(page: &str, words: &str) -> Result<Block, String> {
    let mut blocks = read(page)?;
    blocks.retain(|block| block.code.contains(words));
    match <[Block; 1]>::try_from(blocks) {
        Ok([block]) => Ok(block),
        Err(all) => Err(format!(
            "{page}: {} Rust blocks contain `{words}`, and exactly one must",
            all.len()
        )),
    }
}

fn read(page: &str) -> Result<Vec<Block>, String> {
    let text = fs::read_to_string(root().join(page)).map_err(|error| format!("{page}: {error}"))?;
    rust_blocks(&text).map_err(|error| format!("{page}:{error}"))
}

/// Fails at a fence that could hide Rust from the tests.
fn rust_blocks(markdown: &str) -> Result<Vec<Block>, String> {
    let fence = |line: &str| {
        let line = line.trim_start_matches([' ', '>']);
        let language = line.strip_prefix("```").or(line.strip_prefix("~~~"))?;
        Some(language.trim_matches(['`', '~', ' ']).to_lowercase())
    };
    let (mut lines, mut blocks) = ((1..).zip(markdown.lines()), Vec::new());
    while let Some((line, language)) = lines.find_map(|(line, text)| Some((line, fence(text)?))) {
        let inside = lines.by_ref().take_while(|(_, text)| fence(text).is_none());
        let code = inside.flat_map(|(_, text)| [text, "\n"]).collect();
        match language.split([',', ' ']).next() {
            _ if language == "rust" => blocks.push(Block { line, code }),
            Some("" | "rs" | "rust" | "ignore" | "no_run") => {
                return Err(format!(
                    "{line}: a block is marked `rust` and nothing more, or with another language"
                ));
            }
            _ => {}
        }
    }
    Ok(blocks)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Those below `folder` with this extension, as paths from the root.
    fn files(folder: &Path, extension: &str) -> Vec<PathBuf> {
        let mut found = Vec::new();
        for entry in fs::read_dir(root().join(folder)).unwrap() {
            let path = folder.join(entry.unwrap().file_name());
            if root().join(&path).is_dir() {
                found.extend(files(&path, extension));
            } else if path.extension().is_some_and(|found| found == extension) {
                found.push(path);
            }
        }
        found
    }

    #[test]
    fn every_rust_block_of_every_page_is_in_a_test() {
        let mut tested = Vec::new();
        for file in files(Path::new("host-tests/tests"), "rs") {
            let source = fs::read_to_string(root().join(file)).unwrap();
            let code = source.lines().filter(|line| !line.trim().starts_with("//"));
            for call in code.collect::<String>().split("block!(").skip(1) {
                let (page, words) = two_strings(call).unwrap();
                tested.push(format!("{page}:{}", find(page, words).unwrap().line));
            }
        }
        let mut pages = files(Path::new("docs"), "md");
        pages.push("README.md".into());
        let mut printed = Vec::new();
        for page in pages.iter().map(|page| page.to_str().unwrap()) {
            let blocks = read(page).unwrap();
            printed.extend(blocks.iter().map(|block| format!("{page}:{}", block.line)));
        }
        assert!(!printed.is_empty());
        printed.retain(|block| !tested.contains(block));
        assert!(
            printed.is_empty(),
            "give these a `block!` in host-tests/tests/manual: {printed:?}"
        );
    }

    #[test]
    fn only_plain_rust_and_other_languages_are_allowed() {
        let page = "```sh\nls\n```\n\n  ```rust\n  a();\n  ```\n";
        let code = "  a();\n".into();
        assert_eq!(rust_blocks(page), Ok(vec![Block { line: 5, code }]));
        for fence in ["```", "```rs", "```rust,ignore", "~~~rust no_run"] {
            assert!(rust_blocks(&format!("{fence}\na();\n```\n")).is_err());
        }
    }
}
