"""The calls of one session of agents that send no id, in their real shapes: (thread, messages, headers)."""

from tests.support.histories import assistant, system, tool_turns, user

_AIDER = [
    system("Act as an expert software developer.\nTake requests for changes to the supplied code."),
    user("Change get_factorial() to use math.factorial"),
    assistant("To make this change we need to modify `mathweb/flask/app.py`."),
    user(
        "I switched to a new code base. Please don't consider the above files or try to edit them any longer."
    ),
    assistant("Ok."),
]
_COMMIT = "You are an expert software engineer that generates concise, one-line Git commit messages based on"
_SUMMARIZE = "*Briefly* summarize this partial conversation about programming."


def aider_session(topic):
    calls, done = [], []
    for at in range(5):
        request = f"Now step {at} of the {topic}." if at else f"Fix the {topic}."
        files = [
            user(f"Here are summaries of some files present in my git repository.\nversion {at}"),
            assistant("Ok, I won't try and edit those files without asking first."),
            *done,
            user(f"I have *added these files to the chat* so you can go ahead.\nversion {at}"),
            assistant("Ok, any changes I propose will be to those files."),
        ]
        calls.append(("main", [*_AIDER, *files, user(f"{request}\n\n# *SEARCH/REPLACE block* Rules:")], {}))
        if at == 4:
            break
        reply = f"Edit {at} of the {topic}."
        context = f"\nUSER: {request}\n\nASSISTANT: {reply}\n\n# Diffs:\n+x"
        calls.append(("side commit message", [system(_COMMIT), user(context)], {}))
        done += [user(request), assistant(reply), user("I updated the files."), assistant("Ok.")]
        if at == 3:
            calls.append(("side summary", [system(_SUMMARIZE), user(f"# USER\nFix the {topic}.\n")], {}))
            summary = f"I spoke to you previously about a number of things.\nI asked you about the {topic}."
            done = [user(summary), assistant("Ok.")]
    return calls


def qwen_session(topic):
    def opening(words, *more):
        folder = f"This is the Qwen Code.\nI'm currently working in the directory: /src/{topic}\n"
        texts = [*(f"<system-reminder>\n{text}\n</system-reminder>" for text in (folder, *more)), words]
        return user([{"type": "text", "text": text} for text in texts])

    main, sub = (
        system("You are Qwen Code, a CLI agent."),
        system("You are a general-purpose subagent working"),
    )
    first, resumed = opening(f"Fix the {topic}.", "The current date is: Friday"), opening(f"Fix the {topic}.")
    base = 100 * len(topic)
    steps = tool_turns(base, base + 2, words=5)
    later = [resumed, *steps, assistant(f"The {topic} works."), user("Go on.")]
    calls = [
        *(("main", [main, first, *steps[:end]]) for end in (0, 2)),
        ("subagent", [sub, opening("Look around.")]),
        ("subagent", [sub, opening("Look around."), *tool_turns(base + 50, base + 51, words=5)]),
        ("main", [main, first, *steps]),
        ("main", [main, *later]),
        ("side memory", [system("You are now acting as the managed memory extraction subagent"), *later]),
        ("main", [main, *later, *tool_turns(base + 2, base + 3, words=5)]),
    ]
    return [(*one, {"user-agent": "QwenCode/0.24.4 (linux; x64)"}) for one in calls]
