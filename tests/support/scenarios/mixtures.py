"""`mixtures.py` trains on each Zip and Mix, and resumes the runs that one rank has begun."""

from support import mixtures

if __name__ == "__main__":
    for case in mixtures.CASES:
        mixtures.train(case, f"{case}-ranks", accumulate=2)
        mixtures.train(case, f"{case}-joined")
