//! The source keeps to the order of layers that docs/architecture.md gives.

use crate::manual::{all_files, read, repository};

#[test]
fn each_folder_imports_only_from_those_after_it() {
    let page = read("docs/architecture.md");
    let layers: Vec<_> = page.lines().find(|line| line.starts_with("cli ►")).unwrap().split(" ► ").collect();
    for (number, layer) in layers.iter().enumerate() {
        let files = all_files(repository().join("src").join(layer));
        let sources: Vec<_> = files.iter().filter(|file| file.extension() == Some("rs".as_ref())).collect();
        assert!(!sources.is_empty(), "{layer}");
        for (file, above) in
            sources.into_iter().flat_map(|file| layers[..number].iter().map(move |above| (file, above)))
        {
            let imports = ["::", ";"].iter().any(|end| read(file).contains(&format!("crate::{above}{end}")));
            assert!(!imports, "{file:?} imports from {above}");
        }
    }
}
