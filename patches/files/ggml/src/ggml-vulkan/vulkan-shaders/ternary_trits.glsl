// PTQ1_0's weights in their order, four at a time. A block is 7 words, the last of which ends with its scale.

// which word holds weights 4q to 4q + 3
uint word_with_quad(uint q) { return q < 20 ? q%4 : q < 30 ? 4 + q%2 : 6; }

// Their codes, one in each byte. A byte of the word is a fraction whose digits in base 3 are the codes.
uint quad_from(uint word, uint q) {
    const uint digit = q < 20 ? q/4 : q < 30 ? q/2 - 10 : 2*(q - 30);
    const uint power = digit < 4 ? 0x1B090301u >> 8*digit & 0xFFu : 81;

    // the last eight weights come from two bytes in turn
    const uint even = q < 30 ? word      & 0x00FF00FFu : (word      & 0xFFu)*0x00030001u & 0x00FF00FFu;
    const uint odd  = q < 30 ? word >> 8 & 0x00FF00FFu : (word >> 8 & 0xFFu)*0x00030001u & 0x00FF00FFu;

    return ((even*power & 0x00FF00FFu)*3 >> 8 & 0x00030003u) | ((odd*power & 0x00FF00FFu)*3 & 0x03000300u);
}
