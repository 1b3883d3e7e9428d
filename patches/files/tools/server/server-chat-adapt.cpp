#include "server-chat-adapt.h"

#include <algorithm>
#include <stdexcept>

static const std::vector<std::string> EFFORTS = { "minimal", "low", "medium", "high", "xhigh", "max" };

static bool contains(const std::vector<std::string> & list, const std::string & item) {
    return std::find(list.begin(), list.end(), item) != list.end();
}

std::string server_chat_nearest_effort(const std::string & effort, const std::vector<std::string> & rejected) {
    const int count = EFFORTS.size();
    const int asked = std::find(EFFORTS.begin(), EFFORTS.end(), effort) - EFFORTS.begin();
    for (int distance = 0; asked < count && distance < count; ++distance) {
        for (const int i : { asked + distance, asked - distance }) {
            if (i >= 0 && i < count && !contains(rejected, EFFORTS[i])) {
                return EFFORTS[i];
            }
        }
    }
    return effort;
}

// the effort in the template's arguments, or nothing
static std::string effort_of(const common_chat_templates_inputs & inputs) {
    const auto found = inputs.chat_template_kwargs.find("reasoning_effort");
    if (found == inputs.chat_template_kwargs.end()) {
        return "";
    }
    const common_json value = common_json::parse(found->second);
    return value.is_string() ? value.get<std::string>() : "";
}

static bool is_system(const common_chat_msg & msg) {
    return msg.role == "system" || msg.role == "developer";
}

static bool is_input(const common_chat_msg & msg) {
    return msg.role == "user" || msg.role == "tool";
}

using content_parts = std::vector<common_chat_msg_content_part>;

static content_parts parts_of(const common_chat_msg & msg) {
    return msg.content.empty() ? msg.content_parts : content_parts{ { "text", msg.content, "" } };
}

// Puts `between` between the two, with no seam between parts there, which templates render in different ways.
static content_parts join(content_parts first, const std::string & between, content_parts second) {
    if (first.empty() || first.back().type != "text") {
        first.push_back({ "text", "", "" });
    }
    first.back().text += between;
    if (!second.empty() && second.front().type == "text") {
        first.back().text += second.front().text;
        second.erase(second.begin());
    }
    first.insert(first.end(), second.begin(), second.end());
    return first;
}

static void set_paragraphs(common_chat_msg & msg, content_parts first, content_parts second) {
    const char * between = first.empty() || second.empty() ? "" : "\n\n";

    msg.content_parts = join(std::move(first), between, std::move(second));
    msg.content.clear();
    if (msg.content_parts.size() == 1) {
        msg.content = std::move(msg.content_parts[0].text);
        msg.content_parts.clear();
    }
}

// Those at the start become one. A later one stays where it is, so that the prompt before it stays cached, inside the
// user's or tool's message beside it: a turn of its own would break a template's alternation of roles, or count as
// a new question and so drop the reasoning since the last.
static bool fold_system_messages(std::vector<common_chat_msg> & messages) {
    if (messages.empty() || std::none_of(messages.begin() + 1, messages.end(), is_system)) {
        return false;
    }

    std::vector<common_chat_msg> folded;
    bool is_waiting = false; // the last of them is a system message's own turn, which the next message may take in

    for (common_chat_msg & msg : messages) {
        if (folded.empty() || !is_system(msg)) {
            if (is_waiting && is_input(msg)) {
                set_paragraphs(msg, parts_of(folded.back()), parts_of(msg));
                folded.pop_back();
            }
            folded.push_back(std::move(msg));
            is_waiting = false;
        } else if (is_system(folded.back())) {
            set_paragraphs(folded.back(), parts_of(folded.back()), parts_of(msg));
        } else {
            if (!is_input(folded.back())) {
                folded.emplace_back().role = "user";
                is_waiting = true;
            }
            set_paragraphs(folded.back(), parts_of(folded.back()), join(join({}, "<system>\n", parts_of(msg)), "\n</system>", {}));
        }
    }
    messages = std::move(folded);
    return true;
}

common_chat_session server_chat_adapted_session(
        const common_chat_templates      * tmpls,
        const llama_vocab                * vocab,
        common_chat_templates_inputs       inputs,
        const common_chat_session_params & params) {
    // each change can be made once, so this ends
    while (true) {
        try {
            return common_chat_session(tmpls, vocab, inputs, params);
        } catch (const std::exception &) {
            const common_json caps     = common_chat_templates_get_caps(tmpls);
            const auto        rejected = caps.at("reasoning_effort_rejected").get<std::vector<std::string>>();
            const std::string effort   = effort_of(inputs);
            const std::string nearest  = server_chat_nearest_effort(effort, rejected);

            if (nearest != effort) {
                inputs.chat_template_kwargs["reasoning_effort"] = common_json(nearest).dump();
            } else if (!fold_system_messages(inputs.messages)) {
                const auto levels = caps.at("reasoning_effort_levels").get<std::vector<std::string>>();
                if (!effort.empty() && !rejected.empty() && !contains(levels, effort) && (!contains(EFFORTS, effort) || contains(rejected, effort))) {
                    throw std::invalid_argument("reasoning_effort \"" + effort + "\" is not supported by the chat template, supported levels: " + string_join(levels, ", "));
                }
                throw;
            }
        }
    }
}
