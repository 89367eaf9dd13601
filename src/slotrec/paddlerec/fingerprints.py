"""The fingerprints of the model files that PaddleRec released.

They are `model.py` of 1.8.5, and `dygraph_model.py`, `static_model.py` and `net.py` of 2.0 to 2.3 and of master.
"""

STOCK = {
    "deepfm": (
        "e6a49074ffe4ea3d", "476e68c5086a5ef5", "c0c75286f429cef1", "d8c55e1cdec02bee", "3e890006fdb4f5f1",
        "885887bcac7d45f1", "e0011f7a3527c932", "86813e1d69bc5edf", "f0919b03c97e3bbe", "8e6903961aa4cabb",
    ),
    "dnn": (
        "d2bc8cb5fb35e6f9", "d59c5ca6d6bf5925", "d2216b385c1831ea", "b764dc47e307713b", "49925c9c4d279498",
        "455a5914b9aa130a", "bfef998f99005a10", "2d4dd33f34f1e770", "ec66b6da18f8ef67", "99fff44895c1377b",
        "02a57e5aab51dece", "dbdbaa95ceae53d8",
    ),
    "fm": (
        "eb6e4d6307690fe6", "6a9efa4bf553cf53", "41abbee3eab123be", "11c75a86c7449f37", "f4ccec6ed5c13492",
        "3149a3c94a10c61c", "3696eac26abcfc7b",
    ),
    "logistic_regression": (
        "1bfa8a748a0660d8", "c0a9bc592f224b93", "cdf2cde21659d232", "e51e2d2ba00b916e", "c219437d6c6c77ff",
        "37fb7e15c856977c",
    ),
}  # fmt: skip
