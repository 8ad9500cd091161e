"""Does seeded random things to the trees 0, 1, ... in the working directory, and prints all that it observes."""

import contextlib
import errno
import os
import random
import shutil
import stat
import sys

NAMES = "abc"
STEPS = 150


def write(path, flags, data):
    file = os.open(path, flags, 0o644)
    try:
        return os.write(file, data)
    finally:
        os.close(file)


def read(path):
    with open(path, "rb") as file:
        return file.read()


def describe(status):
    is_file = stat.S_ISREG(status.st_mode)
    # Times that the test set are small; any other is the present, which differs between runs.
    return oct(status.st_mode), is_file and status.st_size, status.st_mtime < 10**6 and status.st_mtime


def through_descriptor(path, action):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return action(descriptor)
    finally:
        os.close(descriptor)


def dump(path):
    status = os.lstat(path)
    if stat.S_ISDIR(status.st_mode):
        return describe(status), {name: dump(f"{path}/{name}") for name in sorted(os.listdir(path))}
    if stat.S_ISLNK(status.st_mode):
        return os.readlink(path)
    return describe(status), read(path), {name: os.getxattr(path, name) for name in sorted(os.listxattr(path))}


def operate(chance, root, exact):
    def pick(depths=(1, 1, 2, 2, 3)):
        return "/".join(chance.choices(NAMES, k=chance.choice(depths)))

    def near():
        inside = os.path.relpath(root) + "/" if chance.random() < 0.5 else root + "/"
        return inside + pick() + chance.choice([""] * 12 + ["/", "/.", "/../a"])

    def rename(source, target):
        if exact or not os.path.isdir(source):
            os.rename(source, target)

    one, other, name, data = near(), near(), pick((1,)), bytes([chance.randrange(97, 123)]) * chance.randrange(1, 5)
    number, mode = chance.randrange(8), chance.choice([0o755, 0o700, 0o555, 0o500])
    operations = {
        "create": lambda: write(one, os.O_WRONLY | os.O_CREAT | os.O_EXCL, data),
        "replace": lambda: write(one, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, data),
        "append": lambda: write(one, os.O_WRONLY | os.O_APPEND, data),
        "patch": lambda: write(one, os.O_RDWR | os.O_NOFOLLOW, data),
        "truncate": lambda: os.truncate(one, number),
        "mkdir": lambda: os.mkdir(one),
        "rmdir": lambda: os.rmdir(one),
        "unlink": lambda: os.unlink(one),
        "rmtree": lambda: os.path.isdir(one) and one[-1] in NAMES and ".." not in one[-5:] and empty(one),
        "rename": lambda: rename(one, other),
        "rename again": lambda: rename(one, f"{root}/{name}"),
        "symlink": lambda: os.symlink(pick((1, 2)), one),
        "link": lambda: exact and os.link(one, other, follow_symlinks=False),
        "chmod": lambda: os.chmod(one, mode),
        "fchmod": lambda: through_descriptor(one, lambda file: os.fchmod(file, 0o750)),
        "utime": lambda: os.utime(one, (number, number + 1)),
        "setxattr": lambda: os.setxattr(one, f"user.{name}", data),
        "mkdirat": lambda: through_descriptor(one, lambda folder: os.mkdir(name, dir_fd=folder)),
        "unlinkat": lambda: through_descriptor(one, lambda folder: os.unlink(name, dir_fd=folder)),
        "chdir": lambda: exact and os.chdir(one),
        "getcwd": lambda: os.path.relpath(os.getcwd(), root),
        "read": lambda: read(one),
        "stat": lambda: describe(os.stat(one)),
        "access": lambda: os.access(one, os.W_OK),
        "scandir": lambda: [(e.name, e.is_symlink(), e.is_dir()) for e in sorted(os.scandir(one), key=repr)],
        "realpath": lambda: os.path.relpath(os.path.realpath(one), root),
    }
    kind = chance.choice(list(operations))
    try:
        outcome = operations[kind]()
    except OSError as error:
        outcome = errno.errorcode.get(error.errno, "refused")
    if kind.startswith("rename") and outcome in ("ENOTDIR", "ENOTEMPTY"):
        outcome = "refused"  # Where both apply, kernels differ in which they report.
    if kind in ("rmdir", "rmtree", "rename", "rename again"):
        leave_if_removed(root)
    print(kind, one.replace(root, ""), other.replace(root, ""), name, "->", outcome)


def empty(folder):
    # Where it would fail half way, what is left depends on the order of the listing.
    if all(os.access(inner, os.W_OK) for inner, _, _ in os.walk(folder)):
        shutil.rmtree(os.path.realpath(folder))


def leave_if_removed(root):
    with contextlib.suppress(OSError):
        if os.path.samestat(os.stat("."), os.stat(os.getcwd())):
            return
    os.chdir(root)


def main(seeds, exact):
    top = os.getcwd()
    for seed in range(seeds):
        os.chdir(root := f"{top}/{seed}")
        chance = random.Random(seed)
        for _ in range(STEPS):
            operate(chance, root, exact)
        print("tree", seed, dump(root))


main(int(sys.argv[1]), sys.argv[2] == "exact")
