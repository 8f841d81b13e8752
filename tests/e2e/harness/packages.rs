//! Publishes a package called `tides`, as each kind of registry serves it.

use super::TestBox;

impl TestBox {
    /// Puts the wheel in the Python package index whose folder is `index`.
    pub fn publish_wheel(&self, index: &str) {
        self.write("wheel/tides.py", "HIGH = 6\n")
            .write(
                "wheel/tides-1.0.dist-info/METADATA",
                "Metadata-Version: 2.1\nName: tides\nVersion: 1.0\n",
            )
            .write("wheel/tides-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            .write("wheel/tides-1.0.dist-info/RECORD", "");
        let pack = format!(
            "cd ../wheel; to=../{index}/tides; mkdir -p $to; python3 -m zipfile -c $to/tides-1.0-py3-none-any.whl *"
        );
        self.outside(&pack).ok();
    }

    /// Makes `servers/<folder>` an npm registry, to be served at `url`. The name is scoped, so that
    /// a path has `%2f`.
    #[cfg(feature = "agents")]
    pub fn publish_package(&self, folder: &str, url: &str) {
        use serde_json::json;

        let mut version = json!({ "name": "@sea/tides", "version": "1.0.0" });
        self.write("servers/package/package.json", &version.to_string())
            .write("servers/package/index.js", "exports.high = 6;\n");
        let archive = "all/@sea/tides/-/tides-1.0.0.tgz";
        let packed = self.outside(&format!(
            "cd ../servers; to={folder}/{archive}; mkdir -p ${{to%/*}}; tar cz package | tee $to | sha1sum"
        ));
        version["dist"] =
            json!({ "tarball": format!("{url}/{archive}"), "shasum": &packed.ok()[..40] });
        let listing = json!({ "name": "@sea/tides", "time": { "1.0.0": "2020-01-01T00:00:00Z" }, "dist-tags": { "latest": "1.0.0" }, "versions": { "1.0.0": version } });
        self.write(&format!("servers/{folder}/@sea/tides"), &listing.to_string());
    }
}
