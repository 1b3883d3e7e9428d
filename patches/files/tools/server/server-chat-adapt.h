#pragma once

// Coding agents write their requests for hosted models, and many chat templates refuse them.
// These functions change such a request as little as makes the template accept it.

#include "chat.h"

#include <string>
#include <vector>

// `effort`, or the nearest level that is not `rejected`, the higher of two that are as near
std::string server_chat_nearest_effort(const std::string & effort, const std::vector<std::string> & rejected);

// A session for `inputs` as they are, if the template accepts them. If not, a reasoning effort among its arguments
// becomes the nearest that it knows, and then system messages other than the first join the messages beside them.
common_chat_session server_chat_adapted_session(
        const common_chat_templates      * tmpls,
        const llama_vocab                * vocab,
        common_chat_templates_inputs       inputs,
        const common_chat_session_params & params);
