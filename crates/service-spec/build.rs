//! Makes a module of each `<name>-svc/spec.rs`, and lists them all in `Service`.

use std::error::Error;
use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    // A new service adds its program to that manifest. The compiler tracks the specs themselves.
    println!("cargo::rerun-if-changed=../../Cargo.toml");
    let top = Path::new("../..").canonicalize()?;
    let mut names = Vec::new();
    for entry in fs::read_dir(&top)? {
        let folder = entry?.file_name();
        names.extend(folder.to_str().and_then(|it| it.strip_suffix("-svc")).map(String::from));
    }
    names.sort();

    let mut code = String::new();
    let mut all = String::new();
    for name in names {
        let spec = top.join(format!("{name}-svc/spec.rs"));
        let constant = name.to_uppercase();
        writeln!(code, "#[path = {spec:?}] pub mod {name};")?;
        writeln!(code, "impl Service {{ pub const {constant}: Self = Self(&{name}::SPEC); }}")?;
        write!(all, "Self::{constant},")?;
    }
    writeln!(code, "impl Service {{ pub const ALL: &[Self] = &[{all}]; }}")?;
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("services.rs"), code)?)
}
