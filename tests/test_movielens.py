import functools
import hashlib
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offline_prompts.movies import movielens
from offline_prompts.movies.ratings import binarise_and_prune

FLAGS = "|0|1" + "|0" * 13 + "|1|0|0|0"
DAT = '1::Matrix, The (1999)::Action|Sci-Fi\n2::Misérables, Les: "A" &amp; B ::Action|Sci-Fi\n'
LAYOUTS = {
    "100k": {
        "u.data": b"7\t1\t5\t0\n7\t2\t3\t0\n",
        "u.item": f'1|Matrix, The (1999)|1999||x{FLAGS}\n2|Misérables, Les: "A" &amp; B |||x{FLAGS}\n'.encode(
            "latin-1"
        ),
    },
    "1m": {"ratings.dat": b"7::1::5::0\n7::2::3::0\n", "movies.dat": DAT.encode("latin-1"), "users.dat": b""},
    "10m": {"ratings.dat": b"7::1::5.0::0\n7::2::3::0\n", "movies.dat": DAT.encode()},
    "latest": {
        "ratings.csv": b"userId,movieId,rating,timestamp\r\n7,1,5.0,0\r\n7,2,3.0,0\r\n",
        "movies.csv": 'movieId,title,genres\n1,"Matrix, The (1999)",Action|Sci-Fi\n'
        '2,"Misérables, Les: ""A"" &amp; B ",Action|Sci-Fi\n'.encode(),
    },
}


def write(folder, files):
    (folder / "inner").mkdir(parents=True)
    for name, data in files.items():
        (folder / "inner" / name).write_bytes(data)
    return folder


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_reads_alike(layout, zipped, tmp_path):
    folder = write(tmp_path / "data", LAYOUTS[layout])
    ratings, movies = movielens.read_movielens(shutil.make_archive(folder, "zip", folder) if zipped else folder)
    assert ratings.astype(float).to_numpy().tolist() == [[7, 1, 5], [7, 2, 3]]
    assert movies.to_numpy().tolist() == [
        ["The Matrix (1999)", "Action, Sci-Fi"],
        ['Misérables, Les: "A" & B', "Action, Sci-Fi"],
    ]


def test_an_own_catalogue_needs_no_genres_and_its_faults_are_named(tmp_path):
    files = {"ratings.csv": b"User;Item;Rating\nu1;b1;4,5\n", "items.csv": b"item,name\nb1,Dune\n"}
    ratings, items = movielens.read_movielens(write(tmp_path / "good", files))
    assert ratings["rating"].tolist() == [4.5] and items.loc["b1"].tolist() == ["Dune", ""]
    with pytest.raises(ValueError, match=r"row 1: .* item b1"):
        movielens.read_movielens(write(tmp_path / "bad", files | {"items.csv": b"item,name\nb2,Dune\n"}))


def test_a_release_is_downloaded_and_its_checksum_checked(tmp_path, monkeypatch):
    archive = shutil.make_archive(tmp_path / "ml-1m", "zip", write(tmp_path / "data", LAYOUTS["1m"]))
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(movielens, "URL", f"http://127.0.0.1:{server.server_port}/{{}}.zip")
        with pytest.raises(ValueError, match="MD5"):
            movielens.read_movielens("ml-1m")
        with open(archive, "rb") as file:
            monkeypatch.setitem(movielens.MD5, "ml-1m", hashlib.file_digest(file, "md5").hexdigest())
        assert len(movielens.read_movielens("ml-1m")[0]) == 2
        server.shutdown()


@given(
    st.lists(
        st.tuples(st.integers(0, 3), st.integers(0, 3), st.sampled_from([1, 3, 3.5, 4, 5])), min_size=1, max_size=60
    ),
    st.integers(1, 2),
)
def test_pruning_equals_removing_one_rating_at_a_time(rows, least):
    left = [(user, item, stars >= 4) for user, item, stars in rows if stars != 3.5]

    def thin(row):
        return any(
            sum(other[side] == row[side] and other[2] == liked for other in left) < least
            for side in (0, 1)
            for liked in (False, True)
        )

    while weak := next(filter(thin, left), None):
        left.remove(weak)
    table = pd.DataFrame(rows, columns=["user", "item", "rating"])
    if left:
        assert list(binarise_and_prune(table, 4, 3, least, False).itertuples(index=False)) == left
    else:
        with pytest.raises(ValueError, match="`min_each=`"):
            binarise_and_prune(table, 4, 3, least, False)


@given(st.integers(0, 1000))
def test_balancing_follows_pruning_and_is_by_user(seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame([(user, item) for user in range(20) for item in range(20)], columns=["user", "item"])
    table["rating"] = rng.choice([2, 3.5, 4, 4.5, 5, 5], len(table))
    pruned, kept = (binarise_and_prune(table, 5, 3, 3, balance, seed, True) for balance in (False, True))
    stars = pruned.merge(table).groupby("liked")["rating"].agg(set)
    assert stars.to_dict() == {False: {2, 3.5, 4.5}, True: {5}} and len(kept.merge(pruned)) == len(kept)
    before, after = (pd.crosstab(rows["user"], rows["liked"]) for rows in (pruned, kept))
    assert after[True].tolist() == after[False].tolist() == before.min(axis=1).tolist()
