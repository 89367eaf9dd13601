"""The fingerprints of the model files that PaddleRec has had: `model.py` in 1.8.5, `dygraph_model.py` and `net.py` in
2.0 to 2.3 and on master."""

STOCK = {
    "deepfm": (
        "e6a49074ffe4ea3d", "476e68c5086a5ef5", "d8c55e1cdec02bee", "3e890006fdb4f5f1", "885887bcac7d45f1",
        "86813e1d69bc5edf", "8e6903961aa4cabb",
    ),
    "dnn": (
        "d2bc8cb5fb35e6f9", "d59c5ca6d6bf5925", "b764dc47e307713b", "455a5914b9aa130a", "bfef998f99005a10",
        "99fff44895c1377b", "dbdbaa95ceae53d8",
    ),
    "fm": (
        "eb6e4d6307690fe6", "6a9efa4bf553cf53", "11c75a86c7449f37", "3149a3c94a10c61c", "3696eac26abcfc7b",
    ),
    "logistic_regression": (
        "1bfa8a748a0660d8", "c0a9bc592f224b93", "e51e2d2ba00b916e", "c219437d6c6c77ff",
    ),
}  # fmt: skip
