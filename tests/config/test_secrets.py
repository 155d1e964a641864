"""A secret is in no file, and little else is taken for one."""

from dataclasses import dataclass
from pathlib import Path

import pytest
from pydantic import AnyUrl, BaseModel, SecretStr
from support.commands import exit_status
from support.estimators import Noisy, Plain
from support.hooks import by_hand, hooked, stop_at
from support.run_folders import assert_same

import dtrain as dt
from dtrain.cli.program import main
from dtrain.config import secrets
from dtrain.log import MASK

pytestmark = pytest.mark.quick

S = "CANARY01"
LONG = "a1B2c3D4" * 5


class Login(BaseModel):
    user: str
    password: str


@dataclass
class Mirror:
    url: str


NAMES = [
    "password", "DB_PASSWORD", "dbPassword", "pgpassword", "passwd", "passphrase", "db_pass", "smtpPass", "pass",
    "pwd", "db_pw", "password2", "token", "hf_token", "hfToken", "hf_token_write", "HF_TOKEN_2", "token_prod",
    "github_token_ci", "api_key", "apiKey", "apikey", "api_keys", "x-api-key", "wandb_key", "wandb.key",
    "wandb.token", "client_secret", "secret", "secret_key", "aws_secret_access_key", "credentials", "secrets.wandb",
    "Authorization", "Proxy-Authorization", "Cookie", "auth", "use_auth_token", "fs.s3a.secret.key",
]  # fmt: skip
TEXTS = [
    f"https://data.example/a.csv?token={S}",
    f"https://data.example/a.csv?v=1&access_token={S}&page=2",
    f"https://data.example/a?key={S}#top",
    f"https://data.example/a?sv=2020&sig={S}",
    f"https://data.example/a?X-Amz-Signature={S}",
    f"postgresql://me:{S}@db.example:5432/sales",
    f"postgresql://me@example.org:{S}@db.example/sales",
    f"redis://:{S}@cache.example",
    f"me:{S}@tcp(db.example:3306)/sales",
    f"host=db user=me password={S} port=5",
    f"host=db password = '{S}'",
    f"Server=db;Uid=me;Pwd={S};Encrypt=yes",
    f"Driver={{SQL}};PWD={{{S}}}",
    f"jdbc:mysql://db.example/sales?user=me&password={S}",
    f"Authorization: Bearer {S}",
    f"Accept: text/csv\nX-Api-Key: {S}",
    f"Bearer {S}",
    f'{{"user": "me", "password": "{S}"}}',
    f"fetch --api-key {S} --all",
    f"fetch --token={S}",
    f"curl -H 'Authorization: Token {S}' https://data.example",
]
NESTED = [
    ["https://a.example", f"https://me:{S}@b.example"],
    [{"host": "a"}, {"host": "b", "password": S}],
    {"a": {"b": [[{"headers": {"Authorization": f"Bearer {S}"}}]]}},
    {"api_keys": {"first": S}},
    [["Accept", "text/csv"], ["X-Api-Key", S]],
    [{"name": "HF_TOKEN", "value": S}],
    ["--verbose", "--password", S],
    {f"https://me:{S}@b.example": 0.5},
    {"a", f"https://me:{S}@b.example"},
    ["a", SecretStr(S)],
    [Login(user="me", password=S)],
    [Mirror(f"https://b.example?token={S}")],
    AnyUrl(f"https://me:{S}@b.example"),
]


@pytest.mark.parametrize("name", NAMES)
def test_a_name_tells(name):
    assert secrets.find(name, S) == secrets.find("extra", [{name: [S]}]) == [S]


@pytest.mark.parametrize("value", TEXTS + NESTED, ids=range(len(TEXTS + NESTED)))
def test_a_form_tells_at_any_depth(value):
    assert secrets.find("source", value) == secrets.find("source", [1, {"a": [value]}]) == [S]


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("password", 123, "123"),
        ("db_pass", 123456, "123456"),
        ("token", 12345678, "12345678"),
        ("db", "pg://me:a/b@c@db.example/x", "a/b@c"),
        ("db", "pg://me:12/ab@db.example/x", "12/ab"),
        pytest.param("index", f"https://aws:{LONG * 40}@pypi.example", LONG * 40, id="long"),
        ("db", "password='two words' host=db", "two words"),
        ("repo", f"https://{LONG}@git.example/a.git", LONG),
        ("mapbox_key", f"pk.{LONG}", f"pk.{LONG}"),
        ("note", f"hf_{LONG}", f"hf_{LONG}"),
        ("note", f"use sk-proj-{LONG} today", f"sk-proj-{LONG}"),
        ("notify", "https://hooks.slack.com/services/T000/B000/XXXXXXXXXXXX", "T000/B000/XXXXXXXXXXXX"),
    ],
)
def test_the_whole_secret_is_found(name, value, secret):
    assert secrets.find(name, value) == [secret]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_tokens", 100_000_000), ("tokens", 10**10), ("pad_token", "pad"), ("turn_token", "<turn>"),
        ("turn_token", 128009), ("pad_token_id", 50256), ("special_tokens", ["a", "b"]), ("tokens", ["a", "b"]),
        ("tokenizer", "gpt2"), ("token_mixer", "mlp"), ("token", {"kind": "bpe", "merges": "a.txt"}),
        ("first_pass", "greedy"), ("low_pass", 4000), ("tokens_per_pass", 4096), ("bypass", "all"), ("passes", 2000),
        ("key", "customer_id"), ("key_column", "id"), ("sort_key", "length"), ("session_key", "session"),
        ("s3_key", "data/2020/train-00001-of-00008.tar"), ("hf_token", True), ("hf_token", None), ("hf_token", ""),
        ("password_file", "login.txt"), ("min_password_length", 8), ("api_key_env", "MY_KEY"), ("secret_bits", 1024),
        ("credentials", Path("login.json")), ("author", "me"), ("lr_groups", {"token": 0.1, "blocks.0.pw": 10}),
        ("columns", ["password", "label"]), ("revision", "0123456789abcdef0123456789abcdef01234567"),
        ("url", "https://data.example:8080/a@v1"), ("url", "ssh://git@git.example/a.git"),
        ("url", "https://data.example/a?page=2&max_tokens=5"), ("image", "torch:2.1@sha256:12ab"),
        ("model", "hf-hub:timm/resnet18@main"), ("prompt", "Basic arithmetic. Keep the secret: be brief."),
    ],
)  # fmt: skip
def test_what_is_no_secret(name, value):
    assert secrets.find(name, value) == []


def test_each_secret_has_a_name_that_does_not_depend_on_its_text():
    def found(first, second):
        return dt.Trainer(Plain, own={"urls": [f"a://u:{first}@h", f"a://h?token={second}"], "n": 1}).config.secrets

    assert found("one", "two") == {"own.urls": "one", "own.urls#2": "two"}
    assert found("z", "a") == {"own.urls": "z", "own.urls#2": "a"}


@pytest.mark.parametrize(
    ("words", "masked"),
    [
        ("--password 123 --max_tokens 5000", "--password * --max_tokens 5000"),
        ("--db-pass=abc --first_pass abc", "--db-pass=* --first_pass abc"),
        ("--set db.password=007 --set=a.token=x --set a.b=c", "--set db.password=* --set=a.token=* --set a.b=c"),
        ("--url a://h?token=x --other=known-one train", "--url * --other=* train"),
        ("--use_token --max_ep 3", "--use_token --max_ep 3"),
    ],
)
def test_a_command_line_loses_its_secrets_and_nothing_else(words, masked):
    assert secrets.mask_argv(words.split(), ["known-one"]) == masked.replace("*", MASK).split()


class Fetching(Noisy):
    class Settings(Noisy.Settings):
        source: str = ""
        login: SecretStr | None = None
        cache_file: Path | None = None

    def build_model(self):
        dt.log.data.warning("Fetching with %s", self.ctx)
        return super().build_model()


def leaks(*texts):
    files = [path for path in Path("runs").rglob("*") if path.is_file()]
    return [path for path in files for text in texts if text.encode() in bytes(path) + path.read_bytes()]


@pytest.mark.medium
def test_no_file_has_any_of_them_and_the_run_resumes_when_they_are_given_again(capsys):
    Path("a.ini").write_text(f"[args]\ncache_file = ${{db:password}}.bin\n[db]\npassword = 9081726\nkey = {LONG}\n")
    own = {f"text{i}": text for i, text in enumerate(TEXTS)} | {name.replace(".", "_"): S for name in NAMES}
    words = "-c", "a.ini", "--model_dir=runs/a", "--source", TEXTS[0], "--login=CANARY02", "--login=CANARY03"
    with dt.ctx(own=own | {"nested": NESTED}):
        assert exit_status(hooked(Fetching, stop_at(8)), *words) == 0
        with pytest.raises(dt.ConfigError, match="is a secret, so the run has not stored it"):
            dt.train(Fetching, model_dir="runs/a")
        assert exit_status(Fetching, *words, "--explain") == exit_status(Fetching, *words) == 0
    assert main(["viz", "runs/a", "--html", "runs/page.html"]) == 0
    assert "Fetching with" in Path("runs/a/log.txt").read_text()
    assert "CANARY" not in "".join(capsys.readouterr())
    assert leaks("CANARY", "9081726", LONG) == []
    assert_same("runs/a", dt.train(Noisy))


def test_a_study_stores_none_and_says_in_best_ini_what_it_left_out():
    study = dt.sweep(Fetching, {"momentum": [0.5]}, source=TEXTS[0], max_ep=1, jobs=1)
    assert leaks(S) == []
    assert "# 'source' holds a secret" in (study.folder / "best.ini").read_text()
    with pytest.raises(dt.ConfigError, match="source is a secret"):
        dt.sweep(Fetching, {"source": ["a", TEXTS[0]]})


def test_a_secret_never_names_a_folder():
    Path("a.ini").write_text("[args]\ntag = ${login}\n")
    with pytest.raises(dt.ConfigError, match="tag holds a secret"):
        dt.Trainer(Fetching, "a.ini", login=SecretStr("abc"))


def test_the_log_hides_a_secret_however_it_is_spelled():
    with dt.log.masking_secrets(["a%2Fb%20c", "x\\y/z"]):
        assert dt.log.masked("a/b c, x\\\\y/z, x%5Cy%2Fz") == ", ".join([MASK] * 3)


def test_a_command_cannot_put_one_in_the_journal():
    class Live(Noisy):
        class Settings(Noisy.Settings):
            source: str = dt.setting("", live=True)

    commands = by_hand(2, f"set source {TEXTS[0]}", f"set sourc {TEXTS[0]}", "set source CANARY02")
    dt.train(hooked(Live, commands), own={"password": "CANARY02"})
    assert leaks("CANARY") == []


def test_a_resume_does_not_fall_back_on_a_sections_default():
    class Sectioned(Noisy):
        class Settings(Noisy.Settings):
            db: dt.Opt = dt.Opt(password="")

    dt.train(hooked(Sectioned, stop_at(8)), model_dir="run", db={"password": S})
    with pytest.raises(dt.ConfigError, match=r"db\.password is a secret"):
        dt.train(Sectioned, model_dir="run")


@pytest.mark.medium
def test_files_to_pass_on_name_no_folder_of_the_machine():
    study = dt.sweep(Plain, {"momentum": [0.5]}, work_dir="PRIVATE", model_dir="study", max_ep=1, jobs=1)
    assert "PRIVATE" not in (study.folder / "best.ini").read_text()
    assert exit_status(hooked(Plain, stop_at(2)), "--work_dir", "PRIVATE", "--model_dir", "run") == 0
    assert main(["viz", "run", "--html", "run.html"]) == 0
    assert "PRIVATE" not in Path("run.html").read_text()


class Secretive(Noisy):
    class Settings(Noisy.Settings):
        hf_token: str = ""
        pad_token: str = "<pad>"
        login: SecretStr | None = None
        url: str = ""

    def step(self, batch):
        if self.progress.step == 8 and not self.ctx.url:
            raise PermissionError(f"{self.ctx.hf_token} and {self.ctx.login.get_secret_value()} were refused")
        return super().step(batch)


@pytest.mark.parametrize(
    ("key", "value", "stored"),
    [("wandb_key", "abcd", False), ("hfToken", "abcd", False), ("api_keys", ["abcd"], False),
     ("db", "pg://u:abcd@h", False), ("sort_key", "abcd", True), ("special_tokens", ["abcd"], True),
     ("eos_token", "abcd", True)],
)  # fmt: skip
def test_what_counts_as_a_secret(key, value, stored):
    assert ("abcd" in dt.Trainer(Plain, own={key: value}).config.to_ini()) == stored


def test_secrets_are_never_stored_or_shown_and_a_resume_asks_for_them(capsys):
    Path("a.ini").write_text("[args]\nurl = https://x/?t=${hf_token}\n[db]\npassword = s3cret-three\n")
    words = "--model_dir=run", "--hf_token", "s3cret-one", "--login=s3cret-two"
    with pytest.raises(PermissionError):
        exit_status(hooked(Secretive, by_hand(2, "set hf_token s3cret-four")), *words)
    with pytest.raises(dt.ConfigError, match="hf_token is a secret, so the run has not stored it"):
        dt.train(Secretive, model_dir="run")
    assert (
        exit_status(Secretive, *words, "-c", "a.ini", "--explain") == exit_status(Secretive, *words, "-c", "a.ini") == 0
    )
    assert main(["viz", "run", "--html", "run/page.html"]) == 0
    assert "s3cret" not in "".join(capsys.readouterr())
    assert not [path for path in Path("run").rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]
    assert 'pad_token = "<pad>"' in Path("run/config.ini").read_text()
