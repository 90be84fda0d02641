"""Converters from rows with `person`, `question` and `answer` to other formats of training data."""

REJECTED_ANSWER = "has t0 and t1"


def create_messages(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def create_sharegpt_messages(question, answer):
    return [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]


def split_into_parts(text):
    return [{"type": "text", "text": text[:3]}, {"type": "text", "text": text[3:]}]


# Each returns the columns that replace `question` and `answer`.
FORMATS = {
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
    "alpaca with input": lambda q, a: {"instruction": q[:6], "input": q[7:], "output": a},
    "input and output": lambda q, a: {"input": q, "output": a},
    "dolly": lambda q, a: {"instruction": q, "context": "", "response": a, "category": "open_qa"},
    "sharegpt": lambda q, a: {"conversations": create_sharegpt_messages(q, a)},
    "messages": lambda q, a: {"messages": create_messages(q, a)},
    "content parts": lambda q, a: {"messages": create_messages(split_into_parts(q), split_into_parts(a))},
    "weight 1": lambda q, a: {"messages": [{**turn, "weight": 1} for turn in create_messages(q, a)]},
    "messages and response": lambda q, a: {"messages": create_messages(q, a)[:1], "response": a},
    "preference": lambda q, a: {"prompt": q, "chosen": a, "rejected": REJECTED_ANSWER},
    "preference with implicit prompt": lambda q, a: {
        "chosen": create_messages(q, a),
        "rejected": create_messages(q, REJECTED_ANSWER),
    },
    "preference with explicit prompt": lambda q, a: {
        "prompt": create_messages(q, a)[:1],
        "chosen": create_messages(q, a)[1:],
        "rejected": create_messages(q, REJECTED_ANSWER)[1:],
    },
    "ultrafeedback": lambda q, a: {
        "prompt": q,
        "chosen": create_messages(q, a),
        "rejected": create_messages(q, REJECTED_ANSWER),
        "messages": create_messages(q, a),
    },
    "sharegpt preference": lambda q, a: {
        "conversations": create_sharegpt_messages(q, a)[:1],
        "chosen": {"from": "gpt", "value": a},
        "rejected": {"from": "gpt", "value": REJECTED_ANSWER},
    },
}


def convert_rows(rows, convert):
    return [{"person": row["person"], **convert(row["question"], row["answer"])} for row in rows]
