import json

import pytest
from data_kit import Prepared, assistant, call, template_ids, tokenizer, user, write_jsonl

from trainworks.data.prepare import kinds_of
from trainworks.errors import UserError

SYSTEM = {"role": "system", "content": "Be brief."}
CHAT = [user("Q"), assistant("A")]
NOT_A_CHAT = '[{"role": "admin"}]'
LONG_CHAT = [SYSTEM, user("P"), assistant("R"), user("Q\n\nI"), assistant("A")]


def sharegpt(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"prompt": "Q", "completion": "A"}, CHAT),
        ({"question": "Q", "answer": "A"}, CHAT),
        ({"problem": "Q", "solution": "A", "answer": "7"}, CHAT),
        ({"instruction": "Q", "input": "", "output": "A", "text": "unused"}, CHAT),
        ({"input": "Q", "output": "A"}, CHAT),
        ({" Question ": "Q", "ANSWER": "A"}, CHAT),
        (CHAT, CHAT),
        ({"messages": json.dumps(CHAT)}, CHAT),
        ({"prompt": repr(CHAT[:1]), "completion": repr(CHAT[1:])}, CHAT),
        ({"Messages": [{"Role": "USER", "Content": "Q"}, {"role": "Gpt", "content": "A"}]}, CHAT),
        ({"messages": [user([{"type": "text", "text": "Q"}]), assistant(["A"])]}, CHAT),
        ({"messages": [{**SYSTEM, "role": "developer"}, *CHAT]}, [SYSTEM, *CHAT]),
        (
            {"system": "Be brief.", "conversations": sharegpt(("human", "Q"), ("gpt", "A"))},
            [SYSTEM, *CHAT],
        ),
        (
            {
                "instruction": "Q", "input": "I", "output": "A",
                "system": "Be brief.", "history": [["P", "R"]],
            },
            LONG_CHAT,
        ),
        ({"instruction": "Q", "context": "I", "response": "A"}, LONG_CHAT[3:]),
        ({"prompt": "Q", "completion": NOT_A_CHAT}, [CHAT[0], assistant(NOT_A_CHAT)]),
    ],
)  # fmt: skip
def test_each_sft_form_means_its_conversation(row, messages):
    assert Prepared([row]).ids == [template_ids(tokenizer(), messages)]


def test_each_spelling_of_calls_and_reasoning_gives_the_same_ids():
    request = {"name": "f", "arguments": {"x": 1}}
    result = {"role": "tool", "content": '{"y": 2}'}
    thinking = [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "A"}]
    first = assistant("", tool_calls=[call(**request)])
    chats = [
        [user("Q"), first, result, assistant("A", reasoning_content="hm")],
        [user("Q"), assistant(None, function_call=request), result, assistant("A", reasoning="hm")],
        [user("Q"), first, {"role": "function", "content": {"y": 2}}, assistant(thinking)],
        [
            *sharegpt(("human", "Q"), ("function_call", json.dumps(request))),
            *sharegpt(("observation", result["content"])),
            assistant("A", thinking="hm"),
        ],
    ]
    prepared = Prepared([{"messages": chat} for chat in chats], style="qwen3")
    assert prepared.ids == [template_ids(prepared.tokenizer, chats[0])] * 4


def test_columns_are_mapped_by_name_path_or_template():
    row = {"Topic": "fish", "n": 2, "prompt": "unused", "out": {"best": ["cod"]}}
    columns = {"prompt": "Name {n} {topic} in {{braces}}", "completion": "out.best.0"}
    expected = [user("Name 2 fish in {braces}"), assistant("cod")]
    assert Prepared([row], source={"columns": columns}).ids == [template_ids(tokenizer(), expected)]
    assert (
        Prepared([row], "prompts", source={"columns": columns}).shard[0].columns["answer"] == "cod"
    )
    with pytest.raises(UserError, match="line 1: there is no column 'topics', only 'Topic'"):
        Prepared([row], source={"columns": {**columns, "prompt": "topics"}})


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": [user("Q")], "chosen": [assistant("A")], "rejected": [assistant("B")]},
        {"chosen": CHAT, "rejected": [user("Q"), assistant("B")]},
        {"prompt": "Q", "chosen": CHAT, "rejected": [user("Q"), assistant("B")], "messages": CHAT},
        {"chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "\n\nHuman: Q\n\nAssistant: B"},
        {"instruction": "Q", "input": "", "chosen": "A", "rejected": "B"},
        {
            "conversations": sharegpt(("human", "Q")),
            "chosen": {"from": "gpt", "value": "A"},
            "rejected": {"from": "gpt", "value": "B"},
        },
    ],
)
def test_each_preference_form_gives_the_same_pair(row):
    prepared = Prepared([row], "preference")
    assert prepared.ids[0] == template_ids(tokenizer(), CHAT[:1], add_generation_prompt=True)
    assert prepared.ids[0] + prepared.ids[1] == template_ids(tokenizer(), CHAT)
    assert prepared.trained() == ["A<|im_end|>", "B<|im_end|>"]
    assert [segment.parent for segment in prepared.shard[0].segments] == [None, 0, 0]


def test_max_length_bounds_the_prompt_and_the_longer_answer():
    rows = [{"prompt": "say", "chosen": " red" * 3, "rejected": " pink" * n} for n in (4, 5)]
    prepared = Prepared(rows, "preference", max_length=6, prompt_format="plain")
    assert (list(map(len, prepared.ids)), list(prepared.dropped)) == ([1, 4, 5], [2])


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"prompt": "Q", "tests": ["a"], "level": 2}, {"tests": ["a"], "level": 2}),
        ({"question": "Q", "Answer": 7}, {"answer": "7"}),
        ({"problem": "Q", "solution": "S"}, {"solution": "S", "answer": "S"}),
        ({"problem": "Q", "solution": "S", "answer": "7"}, {"solution": "S", "answer": "7"}),
        ({"messages": CHAT}, {"answer": "A"}),
        (
            {"prompt": [user("Q")], "reward_model": {"ground_truth": "7"}},
            {"reward_model": {"ground_truth": "7"}, "answer": "7"},
        ),
    ],
)
def test_each_prompt_form_hands_its_columns_to_the_rewards(row, columns):
    prepared = Prepared([row], "prompts")
    assert prepared.ids == [template_ids(tokenizer(), CHAT[:1], add_generation_prompt=True)]
    assert prepared.shard[0].columns == columns
    assert prepared.shard[0].targets == 0


def test_prompts_leave_room_for_generation():
    rows = [{"prompt": "say" + " red" * n} for n in (3, 4)]
    prepared = Prepared(rows, "prompts", max_length=10, reserve=6, prompt_format="plain")
    assert prepared.dropped == {2: "too long: 5 tokens and 6 to generate, and max_length is 10"}


@pytest.mark.parametrize(
    ("kind", "row", "reason"),
    [
        ("sft", {"q": "Q", "a": "A"}, "the columns are 'q', 'a'"),
        ("sft", {"question": "Q", "answer": None}, "'answer' has no value"),
        ("sft", {"instruction": None, "input": "I", "output": "A"}, "'instruction' has no value"),
        ("sft", {"prompt": "Q", "Prompt": "R", "completion": "A"}, "differ only in case"),
        ("sft", {"prompt": "Q", "completion": " "}, "assistant turn is empty"),
        ("sft", {"messages": CHAT[:1]}, "no assistant turn"),
        ("sft", {"messages": []}, "list of messages"),
        ("sft", {"messages": [user([{"type": "image"}]), CHAT[1]]}, "type 'image'"),
        ("sft", {"messages": [CHAT[0], assistant("", tool_calls=[call("f", "{x")])]}, "arguments"),
        ("sft", {"system": "Other", "messages": [SYSTEM, *CHAT]}, "different system prompts"),
        ("sft", {"input_ids": [5, 6]}, "need labels"),
        ("sft", {"input_ids": [5, 6], "labels": [6, -100]}, "Don't shift"),
        ("sft", {"input_ids": [5, 6], "labels": [5]}, "1 values for 2"),
        ("sft", 7, "should be an object"),
        ("text", {"input_ids": [5, 10**6]}, "token id 1000000 is outside"),
        ("text", {"text": ["a"]}, "should be text"),
        ("preference", {"chosen": CHAT, "rejected": [user("R"), CHAT[1]]}, "differ before"),
        (
            "preference",
            {"prompt": "R", "chosen": CHAT, "rejected": [CHAT[0], assistant("B")]},
            "prompt column",
        ),
    ],
)
def test_a_malformed_row_stops_the_run_with_its_cause(kind, row, reason):
    with pytest.raises(UserError, match=f"malformed rows:\n.*rows.jsonl, line 1: .*{reason}"):
        Prepared([row], kind)


def test_a_well_formed_row_that_teaches_nothing_is_counted_without_stopping():
    pairs = [{"prompt": "Q", "chosen": "A", "rejected": text} for text in ("B", "A", "A ")]
    assert list(Prepared(pairs, "preference", "llama3").dropped) == [2, 3]
    assert list(Prepared([{"text": "a"}, {"text": " "}], "text").dropped) == [2]


@pytest.mark.parametrize(
    ("row", "kinds"),
    [
        ({"question": "Q", "answer": "A"}, ["sft", "prompts"]),
        ({"messages": CHAT}, ["sft", "prompts"]),
        ({"text": "T"}, ["text"]),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, ["preference", "prompts"]),
        ({"other": "T"}, []),
    ],
)
def test_the_kinds_that_rows_can_serve_as(row, kinds, tmp_path):
    assert kinds_of(str(write_jsonl(tmp_path / "rows.jsonl", [row]))) == kinds
