//! A folder to run the command in, and files to give it.

use std::io::{Cursor, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::{env, fs};

use serde_json::Value;
use tempfile::TempDir;

/// For each `fn name(&Bench)`, stamps the tests `name::emulator` and `name::gpu`.
macro_rules! on_both_devices {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            #[test]
            fn emulator() {
                super::$name(&super::Bench::emulated());
            }

            #[test]
            #[ignore = "needs a GPU and the `cuda` feature"]
            fn gpu() {
                super::$name(&super::Bench::on("cuda:0"));
            }
        }
    )*};
}
pub(crate) use on_both_devices;

/// The command of the bundle that this test is in, or else the one that cargo built.
pub fn executable() -> PathBuf {
    let bundled = env::current_exe().unwrap().parent().unwrap().with_file_name("bin").join("warpweft");
    if bundled.is_file() { bundled } else { env!("CARGO_BIN_EXE_warpweft").into() }
}

/// A temporary working folder, and the device that an operation runs on unless a test names another.
pub struct Bench {
    folder: TempDir,
    pub device: &'static str,
}

impl Bench {
    pub fn emulated() -> Self {
        Self::on("emulated:sm_90")
    }

    pub fn on(device: &'static str) -> Self {
        Self { folder: tempfile::tempdir().unwrap(), device }
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.folder().join(name), bytes).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.folder().join(name)).unwrap()
    }

    /// The command, with arguments that are separated by spaces.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(executable());
        command.current_dir(self.folder()).args(arguments.split_whitespace());
        if ["attention", "causal", "conv", "model", "sddmm", "spmm"].iter().any(|name| arguments.starts_with(name))
            && !arguments.contains("--device")
        {
            command.args(["--device", self.device]);
        }
        command
    }

    /// What a run prints. It must succeed, and without a terminal say nothing on standard error.
    #[track_caller]
    pub fn text(&self, arguments: &str) -> String {
        let Output { status, stdout, stderr } = self.command(arguments).output().unwrap();
        assert!(status.success() && stderr.is_empty(), "{arguments}: {status}: {}", String::from_utf8_lossy(&stderr));
        String::from_utf8(stdout).unwrap()
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.text(&format!("{arguments} --json"))).unwrap()
    }

    /// The shape and the values that `conv` writes, in f32.
    #[track_caller]
    pub fn result(&self, flags: &str) -> (Vec<u64>, Vec<f32>) {
        self.text(&format!("conv {flags} --out y.npy"));
        self.load("y.npy")
    }

    pub fn load<T: npyz::Deserialize>(&self, name: &str) -> (Vec<u64>, Vec<T>) {
        let bytes = self.read(name);
        let file = npyz::NpyFile::new(bytes.as_slice()).unwrap();
        (file.shape().into(), file.into_vec().unwrap())
    }

    /// [`Self::fails`], for the flags of `conv`.
    #[track_caller]
    pub fn refuses(&self, flags: &str, status: i32, cause: &str) {
        self.fails("conv", flags, status, cause);
    }

    /// Checks that an operation fails with `status`, names `cause`, and touches neither its `--out` nor the folder.
    #[track_caller]
    pub fn fails(&self, operation: &str, flags: &str, status: i32, cause: &str) {
        self.write("kept.npy", "kept");
        let files = || fs::read_dir(self.folder()).unwrap().count();
        let (before, out) = (files(), if flags.contains("--out ") { "" } else { "--out kept.npy" });
        assert_failed(self.command(&format!("{operation} {flags} {out}")), status, cause);
        assert_eq!((self.read("kept.npy"), files()), (b"kept".into(), before), "{flags}");
    }
}

#[track_caller]
pub fn assert_failed(mut command: Command, status: i32, cause: &str) {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(message.starts_with("error: ") && message.contains(cause), "{command:?} should name `{cause}`: {message}");
    assert_eq!((output.status.code(), output.stdout.len()), (Some(status), 0), "{command:?}: {message}");
}

/// A `.npy` file with this version of the format and this header, laid out as NumPy does it.
pub fn npy_with(version: u8, header: &str, data: &[u8]) -> Vec<u8> {
    let length_bytes = if version == 1 { 2 } else { 4 };
    let length = (8 + length_bytes + header.len() + 1).next_multiple_of(64) - 8 - length_bytes;
    let text = format!("{header:0$}\n", length - 1);
    [b"\x93NUMPY", &[version, 0][..], &length.to_le_bytes()[..length_bytes], text.as_bytes(), data].concat()
}

/// A `.npy` file in C order. `shape` is the inside of a Python tuple.
pub fn npy(descr: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    npy_with(1, &format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({shape}), }}"), data)
}

/// A zip archive of these names and contents, as `numpy.savez_compressed` makes it.
pub fn zip(members: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let mut writer = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in members {
        writer.start_file(*name, zip::write::SimpleFileOptions::default().large_file(true)).unwrap();
        writer.write_all(bytes).unwrap();
    }
    writer.finish().unwrap().into_inner()
}

pub fn npy_f32(shape: &str, values: &[f32]) -> Vec<u8> {
    npy("<f4", shape, bytemuck::cast_slice(values))
}
