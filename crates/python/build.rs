fn main() {
    // Unit tests link to libpython, which the extension itself does not.
    pyo3_build_config::add_libpython_rpath_link_args();
}
