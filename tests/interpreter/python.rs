//! The embedded Python does to files what the host's Python does.

use crate::harness::TestBox;
use crate::likeness::assert_alike;

fn assert_programs_alike(programs: &[&str]) {
    let script = |program| format!("seq 3 > a; python3 - <<'E'\nimport os\n{program}\nE");
    let scripts: Vec<String> = programs.iter().map(script).collect();
    assert_alike(scripts.iter().map(String::as_str));
}

#[test]
fn a_descriptor_has_its_files_mode() {
    assert_programs_alike(&[
        "import fileinput\nfor line in fileinput.input('a', inplace=True): print('>', line, end='')",
        "n = os.open('scripts/build.sh', 0); print(os.fstat(n).st_mode, os.read(n, 2))
n = os.open('r', os.O_WRONLY | os.O_CREAT, 0o400); os.write(n, b'x'); print(os.fstat(n).st_mode)
with open('x', 'w') as f: os.fchmod(f.fileno(), 0o700)",
    ]);
}

#[test]
fn a_descriptor_follows_its_file() {
    assert_programs_alike(&[
        "import tempfile
n, name = tempfile.mkstemp(dir='.'); os.write(n, b'new'); os.replace(name, 'a'); os.write(n, b'er'); os.close(n)
f = open('gone', 'w'); f.write('x'); os.remove('gone'); f.close()
f = open('src/n', 'w'); f.write('x'); os.rename('src', 'moved'); f.close()
with tempfile.NamedTemporaryFile('w+', dir='.') as f: f.write('t'); f.seek(0); print(f.read())
with tempfile.TemporaryFile(dir='.') as f: f.write(b't'); f.seek(0); print(f.read())",
    ]);
}

#[test]
fn writes_are_merged_and_none_is_lost() {
    assert_programs_alike(&[
        "import logging
logging.basicConfig(filename='a'); logging.error('1'); open('a', 'a').write('direct\\n'); logging.error('2')
kept = open('unclosed', 'w'); kept.write('x')",
        "with open('a', 'r+') as f: f.write('x'); f.seek(0, 2); f.write('end'); f.truncate(8)
with open('a', 'a+') as f: f.write('y'); f.seek(0); print(f.read())
with open('a', 'a') as f: print(f.tell()); f.truncate(2); f.write('z')
for name, mode in ('a', 'x'), ('no/a', 'w'), ('no', 'r+'), ('src', 'w'):
    try: open(name, mode)
    except OSError as error: print(type(error), error.filename)",
        "import shutil, zipfile, pathlib
with zipfile.ZipFile('z', 'w') as z: z.writestr('big', 'x' * 99999); z.write('a')
print(zipfile.ZipFile('z').read('a')); os.remove('z'); shutil.copy('a', 'b'); pathlib.Path('t').touch()
files = [open(f'f{n}', 'w') for n in range(80)]
for f in files: f.write(f.name); f.close()
open(os.devnull, 'w').write('x')",
    ]);
    assert_alike([r#"timeout 4 python3 -c 'import time
f = open("log", "a"); f.write("a\n"); f.flush(); print(flush=True); time.sleep(1)
f.write("c\n"); f.flush(); time.sleep(30)' | { read; echo b >> log; }"#]);
}

#[test]
fn a_write_is_decided_when_the_file_is_opened() {
    let test_box = TestBox::new();
    test_box.bash("echo a | tee ro wo");
    for mode in ["a", "r+", "w"] {
        let output =
            test_box.shell(&format!("python3 -c 'f = open(\"ro\", \"{mode}\"); print(1)'"));
        assert!(output.status == 1 && output.stdout.is_empty(), "{output:?}");
        assert!(output.stderr.contains("policy denied"), "{output:?}");
    }
    assert_eq!(test_box.shell("python3 -c 'open(\"wo\", \"a\").write(\"b\")'").stderr, "");
    assert_eq!(test_box.bash("cat ro wo").stdout, "a\na\nb");
}
