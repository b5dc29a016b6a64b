import shutil

PROGRAMS = ["chromium", "chromium-browser", "google-chrome"]


def browser(folder):
    """The command for a headless browser that reaches this machine alone, and keeps its files in `folder`."""
    program = next(filter(None, map(shutil.which, PROGRAMS)), None)
    assert program, f"none of {', '.join(PROGRAMS)} is installed"
    return [
        program,
        "--headless",
        # The sandbox does not start as root, which CI often is.
        "--no-sandbox",
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        f"--user-data-dir={folder / 'profile'}",
    ]
