//! Generates the headers, and compares them with those in `include`. With `NILGRAD_UPDATE_HEADERS=1` it writes them.

use std::path::Path;

use cbindgen::{Builder, Config, DocumentationStyle, Language, Style};

const CONTRACT: &str = "\
// nilgrad: neural-network gradients on any GPU. The manual is docs/c.md.
//
// - A pointer is NULL, or valid for what its type and its count say until the call returns. NULL is an error unless
//   a comment allows it. Texts are UTF-8.
// - A function that can fail returns a status, and nilgrad_last_error then names the cause.
// - What a function returns through a pointer to a pointer is NULL after a failure. Otherwise the app frees it once,
//   with the function of its type. Objects can be freed in any order, and freeing NULL does nothing.
// - Any thread can use any object. Calls on one object take turns.";

const VULKAN: &str = "\
// nilgrad on an app's own Vulkan device, queue and buffers. The rules of nilgrad.h hold here too, and docs/c.md has
// those for ownership and synchronisation. A Vulkan handle is null or valid. Apple's systems lack these functions.";

fn config(opening: &str, guard: &str) -> Config {
    let mut config = Config {
        language: Language::C,
        cpp_compat: true,
        style: Style::Both,
        documentation_style: DocumentationStyle::C99,
        usize_is_size_t: true,
        line_length: 120,
        no_includes: true,
        header: Some(format!("{opening}\n//\n// Generated from c/src by c/tests/header.rs.")),
        include_guard: Some(guard.to_owned()),
        ..Config::default()
    };
    config.export.rename.insert("Text".to_owned(), "const char *".to_owned());
    config
}

/// The header has the functions of `modules`, in their order.
fn assert_current(name: &str, config: Config, modules: &[&str]) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR"));
    let sources = modules.iter().map(|module| folder.join(format!("src/{module}.rs")));
    let mut bytes = Vec::new();
    sources.fold(Builder::new().with_config(config), Builder::with_src).generate().unwrap().write(&mut bytes);
    let generated = String::from_utf8(bytes).unwrap().replace("const char * ", "const char *");

    let path = folder.join("include").join(name);
    if std::env::var_os("NILGRAD_UPDATE_HEADERS").is_some() {
        std::fs::write(&path, &generated).unwrap();
    }
    assert!(
        std::fs::read_to_string(&path).unwrap() == generated,
        "{name} is stale; run NILGRAD_UPDATE_HEADERS=1 cargo test --package nilgrad-c --test header"
    );
}

#[test]
fn the_main_header_is_current() {
    let mut config = config(CONTRACT, "NILGRAD_H");
    config.sys_includes = ["stdbool.h", "stddef.h", "stdint.h"].map(String::from).into();
    config.after_includes = Some(format!("\n#define NILGRAD_VERSION \"{}\"", env!("CARGO_PKG_VERSION")));
    let modules = ["status", "bytes", "arrays", "device", "model", "ports", "trainer", "predictor", "solver"];
    assert_current("nilgrad.h", config, &modules);
}

#[test]
fn the_vulkan_header_is_current() {
    let mut config = config(VULKAN, "NILGRAD_VULKAN_H");
    config.sys_includes = vec!["vulkan/vulkan_core.h".to_owned()];
    config.includes = vec!["nilgrad.h".to_owned()];
    let modules = ["vulkan/features", "vulkan/adoption", "vulkan/buffer", "vulkan/frame", "vulkan/reading"];
    assert_current("nilgrad_vulkan.h", config, &modules);
}
