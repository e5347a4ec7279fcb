//! A crate's top modules import each other in one direction only.
//!
//! A name that `lib.rs` re-exports counts as an import of the module that it comes from. Code that
//! is built only for tests or fuzzing does not count.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Attribute, Item, ItemMod, Meta, UseTree};

#[test]
fn the_transport_has_no_import_cycle() {
    assert_layered("transport");
}

#[test]
fn the_driver_has_no_import_cycle() {
    assert_layered("mlx4-driver");
}

#[test]
fn the_simulator_has_no_import_cycle() {
    assert_layered("boards/sim");
}

#[track_caller]
fn assert_layered(folder: &str) {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let cycles = imports_in_cycles(&workspace.join(folder));
    assert!(cycles.is_empty(), "import cycles:\n{}", cycles.join("\n"));
}

/// Each import between top modules of the crate in `folder` that is part of a cycle.
fn imports_in_cycles(folder: &Path) -> Vec<String> {
    let imports = imports(&folder.join("src"));
    let reaches = |from: &String, to: &String| {
        let (mut seen, mut open) = (BTreeSet::new(), vec![from]);
        while let Some(module) = open.pop() {
            let next = imports.keys().filter(|(user, _)| user == module);
            open.extend(next.map(|(_, used)| used).filter(|&used| seen.insert(used)));
        }
        seen.contains(to)
    };
    (imports.iter())
        .filter(|((user, used), _)| reaches(used, user))
        .map(|((user, used), names)| format!("{user} -> {used}: {names:?}"))
        .collect()
}

/// For each top module and another that it uses, the names by which it does.
fn imports(src: &Path) -> BTreeMap<(String, String), BTreeSet<String>> {
    let root = parse(&src.join("lib.rs"));
    let modules = Vec::from_iter(root.items.iter().filter_map(|item| match item {
        Item::Mod(module) if !is_for_tests(&module.attrs) => Some(module),
        _ => None,
    }));
    assert!(!modules.is_empty(), "{} has no modules", src.display());
    let names = modules.iter().map(|module| module.ident.to_string());
    let mut homes = BTreeMap::from_iter(names.map(|name| (name.clone(), name)));
    for item in &root.items {
        let Item::Use(export) = item else { continue };
        for (path, name) in flatten(&export.tree) {
            let first = path.iter().find(|&part| part != "crate" && part != "self");
            if let Some(home) = first.and_then(|first| homes.get(first)).cloned() {
                assert!(name != "*", "lib.rs must name what it takes from {home}");
                homes.insert(name, home);
            }
        }
    }
    let mut imports = BTreeMap::<_, BTreeSet<_>>::new();
    for module in modules {
        let mut finder = RootNames {
            folder: src.into(),
            depth: 0,
            found: BTreeSet::new(),
        };
        finder.visit_item_mod(module);
        for (name, home) in &homes {
            let is_used = finder.found.contains(name) || finder.found.contains("*");
            if is_used && module.ident != home {
                let edge = (module.ident.to_string(), home.clone());
                imports.entry(edge).or_default().insert(name.clone());
            }
        }
    }
    imports
}

fn parse(file: &Path) -> syn::File {
    let text = fs::read_to_string(file).unwrap_or_else(|why| panic!("{}: {why}", file.display()));
    syn::parse_file(&text).unwrap_or_else(|why| panic!("{}: {why}", file.display()))
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| match &attribute.meta {
        Meta::List(list) if list.path.is_ident("cfg") => {
            let condition = list.tokens.to_string().replace(' ', "");
            ["test", "fuzzing", "any(test,fuzzing)"].contains(&condition.as_str())
        }
        other => other.path().is_ident("test"),
    })
}

/// Each path that a `use` takes, with the name that it gives it.
fn flatten(tree: &UseTree) -> Vec<(Vec<String>, String)> {
    let leaf = |name: String, alias: String| vec![(vec![name], alias)];
    match tree {
        UseTree::Name(one) => leaf(one.ident.to_string(), one.ident.to_string()),
        UseTree::Rename(one) => leaf(one.ident.to_string(), one.rename.to_string()),
        UseTree::Glob(_) => leaf("*".into(), "*".into()),
        UseTree::Group(group) => group.items.iter().flat_map(flatten).collect(),
        UseTree::Path(step) => (flatten(&step.tree).into_iter())
            .map(|(rest, name)| ([vec![step.ident.to_string()], rest].concat(), name))
            .collect(),
    }
}

/// Finds the names that a module and those inside it take from the crate's root.
struct RootNames {
    /// Where the files of the current module's children are.
    folder: PathBuf,
    /// How many `super`s lead from the current module to the root.
    depth: usize,
    found: BTreeSet<String>,
}

impl RootNames {
    fn note(&mut self, path: &[String]) {
        let supers = path.iter().take_while(|&part| part == "super").count();
        let name = match path {
            [first, rest @ ..] if first == "crate" => rest.first(),
            _ => path.get(supers).filter(|_| supers == self.depth),
        };
        self.found.extend(name.cloned());
    }

    /// A macro's input has no grammar, so this takes each run of words joined by colons for a path.
    fn scan(&mut self, tokens: TokenStream) {
        let (mut path, mut colons) = (Vec::new(), 0);
        for token in tokens {
            match token {
                TokenTree::Punct(mark) if mark.as_char() == ':' => colons += 1,
                TokenTree::Ident(word) => {
                    if std::mem::take(&mut colons) != 2 {
                        path.clear();
                    }
                    path.push(word.to_string());
                    self.note(&path);
                }
                TokenTree::Group(group) => self.scan(group.stream()),
                _ => path.clear(),
            }
        }
    }
}

impl Visit<'_> for RootNames {
    fn visit_item_mod(&mut self, module: &ItemMod) {
        if is_for_tests(&module.attrs) {
            return;
        }
        self.folder.push(module.ident.to_string());
        self.depth += 1;
        let alone = self.folder.with_extension("rs");
        match module.content {
            Some(_) => visit::visit_item_mod(self, module),
            None if alone.exists() => self.visit_file(&parse(&alone)),
            None => self.visit_file(&parse(&self.folder.join("mod.rs"))),
        }
        self.depth -= 1;
        self.folder.pop();
    }

    fn visit_item_fn(&mut self, function: &syn::ItemFn) {
        if !is_for_tests(&function.attrs) {
            visit::visit_item_fn(self, function);
        }
    }

    fn visit_item_use(&mut self, import: &syn::ItemUse) {
        if !is_for_tests(&import.attrs) {
            (flatten(&import.tree).iter()).for_each(|(path, _)| self.note(path));
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let parts = path.segments.iter().map(|part| part.ident.to_string());
        self.note(&Vec::from_iter(parts));
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.scan(call.tokens.clone());
        visit::visit_macro(self, call);
    }
}

/// The cycles of a crate in which `top` uses `middle`, which uses `low`, whose child is `inner`.
fn made_up(inner: &str) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir_all(folder.path().join("src/low")).unwrap();
    for (file, text) in [
        (
            "lib.rs",
            "mod low; mod middle; mod top; pub use top::{Top, Top as Peak};",
        ),
        ("top.rs", "pub struct Top(crate::middle::Middle);"),
        ("middle.rs", "use super::low::Low; pub struct Middle(Low);"),
        ("low/mod.rs", "mod inner; pub struct Low;"),
        ("low/inner.rs", inner),
    ] {
        fs::write(folder.path().join("src").join(file), text).unwrap();
    }
    imports_in_cycles(folder.path())
}

#[test]
fn a_cycle_is_found_however_it_is_written() {
    assert_eq!(
        made_up("use crate::Top;"),
        [
            r#"low -> top: {"Top"}"#,
            r#"middle -> low: {"low"}"#,
            r#"top -> middle: {"middle"}"#,
        ]
    );
    for inner in [
        "use crate::{low::Low, top::Top};",
        "use crate::Peak;",
        "use super::super::top;",
        "fn f(_: Option<crate::Top>) {}",
        "fn f() { assert!(matches!(x, Some(crate::Top(_)))); }",
        "macro_rules! m { () => { $crate::top::Top } }",
        "mod deeper { use super::super::super::Top; }",
        "#[cfg(any(test, feature = \"x\"))] use crate::Top;",
    ] {
        assert_eq!(made_up(inner).len(), 3, "{inner}");
    }
    // This also imports `middle`.
    assert_eq!(made_up("use crate::*;").len(), 4);
}

#[test]
fn tests_comments_and_a_modules_own_names_make_no_cycle() {
    for inner in [
        "use super::*; use crate::low::Low;",
        "use super::top;",
        "/// See [`crate::Top`].\nfn f() {}",
        "#[cfg(test)] mod tests { use crate::Top; }",
    ] {
        assert_eq!(made_up(inner), [""; 0], "{inner}");
    }
}
