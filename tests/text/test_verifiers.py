import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxllm.text.chat.verifiers import exact_match, final_number


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("9 * 2 = 18\n#### 18", "She makes 9 * 2 = $<<9*2=18>>18.\n#### 18", True),
        ("#### 18\nQuestion 2: what", "#### 18", True),
        ("So \\boxed{18}, in 3 days", 18, True),
        ("It costs $1,250.00.", "#### 1250", True),
        ("1,2,3", 3, False),
        ("That is 20-2", 2, False),
        (r"\boxed{2}", r"3\sqrt{2}", False),
        (r"\boxed{\sqrt{18}}", r"3\sqrt{2}", True),
        (r"It is 3\sqrt{2} long", r"3\sqrt{2}", True),
        (r"It is $3\sqrt{2}$.", 2, False),
        (r"\boxed{4}", r"4\pi", False),
        ("The area is 4π", r"4\pi", True),
        (r"\boxed{7}", "(1, 7)", False),
        ("The vertex is (1, 7).", "(1, 7)", True),
        (r"\boxed{(7,1)}", "(1, 7)", False),
        ("11", "1.2E+11", False),
        ("It is 120,000,000,000", "1.2E+11", True),
        ("0", 1e-7, False),
        ("She pays $5 and then $18.", "It is 18 dollars.", True),
        ("x = **18**", 18, True),
        ("3 + 4 = 7", 7, True),
        ("-$5", -5, True),
        ("答案是-5。", "-5", True),
        ("1/2", 0.5, True),
        (".5", "0.50", True),
        (r"\boxed{-\frac{1}{2}}", -0.5, True),
        (r"\boxed{\frac{1}{3}}", r"\boxed{\dfrac{1}{2}}", False),
        (r"\boxed{2\sqrt{3}}", 2, False),
        (r"\boxed{\$1{,}000 \text{ dollars}}", 1000, True),
        ("#### Step 1\nSo the answer is 42", 42, True),
        ("It is –5", -5, True),
        ("It is negative 5", 5, False),
        ("It is 5²", 5, False),
        ("It is 1½", "1 1/2", True),
        ("It is 1 1/2", 0.5, False),
        ("It is 2 × 10^3", 1000, False),
        ("The root is 3i", 3, False),
        (r"\boxed{2}", "sqrt(2)", False),
        (r"\boxed{90}", "90°", True),
        (r"\boxed{9:16}", r"\boxed{9:16}", True),
        ("5", -5, False),
        ("18 or 19", 18, False),
        ("180", 18, False),
        ("18 ####", 18, False),
        ("9" * 5000, 18, False),
        ("", 0, False),
    ],
)
def test_final_number_rewards_only_an_equal_value(completion, answer, expected):
    assert final_number(completion, answer) == expected


@given(st.integers(-(10**12), 10**12))
def test_separators_do_not_change_a_number(number):
    completion = f"It is {number:,}."
    assert final_number(completion, number)
    assert not final_number(completion, number + 1)


def test_an_answer_without_a_number_is_an_error():
    with pytest.raises(ValueError, match="holds no number"):
        final_number("3", "three")


@pytest.mark.parametrize(
    "answer",
    [
        "#DIV/0!",
        "1,5",
        "1.234,5",
        "2-Jan",
        "(3)",
        "01/02/2024",
        "3 or 4",
        "3 cats, 4 dogs",
        "3 million",
        "3万",
        "at least 3",
        "log 3",
        "3:30",
        "3-5",
        "Err:502",
    ],
)
def test_an_ambiguous_answer_is_an_error(answer):
    with pytest.raises(ValueError, match="the answer"):
        final_number("3", answer)


def test_exact_match_ignores_only_surrounding_whitespace():
    assert [exact_match(text, "Paris") for text in (" Paris\n", "paris", "Paris.")] == [1, 0, 0]
