"""Published lists: Singh et al.'s pairs, and the attribute groups of Animals with Attributes."""

PRESETS: dict[str, tuple[tuple[str, str], ...]] = {
    "coco_stuff": (  # Table 10
        ("cup", "dining table"),
        ("wine glass", "person"),
        ("handbag", "person"),
        ("apple", "fruit"),
        ("car", "road"),
        ("bus", "road"),
        ("potted plant", "vase"),
        ("spoon", "bowl"),
        ("microwave", "oven"),
        ("keyboard", "mouse"),
        ("skis", "person"),
        ("clock", "building-other"),
        ("sports ball", "person"),
        ("remote", "person"),
        ("snowboard", "person"),
        ("toaster", "ceiling-other"),
        ("hair drier", "towel"),
        ("tennis racket", "person"),
        ("skateboard", "person"),
        ("baseball glove", "person"),
    ),
    "deepfashion": (  # Table 11
        ("bell", "lace"),
        ("cut", "bodycon"),
        ("animal", "print"),
        ("flare", "fit"),
        ("embroidery", "crochet"),
        ("suede", "fringe"),
        ("jacquard", "flare"),
        ("trapeze", "striped"),
        ("neckline", "sweetheart"),
        ("retro", "chiffon"),
        ("sweet", "crochet"),
        ("batwing", "loose"),
        ("tassel", "chiffon"),
        ("boyfriend", "distressed"),
        ("light", "skinny"),
        ("ankle", "skinny"),
        ("french", "terry"),
        ("dark", "wash"),
        ("medium", "wash"),
        ("studded", "denim"),
    ),
    "awa": (  # Table 12
        ("white", "ground"),
        ("longleg", "domestic"),
        ("forager", "nestspot"),
        ("lean", "stalker"),
        ("fish", "timid"),
        ("hunter", "big"),
        ("plains", "stalker"),
        ("nocturnal", "white"),
        ("nestspot", "meatteeth"),
        ("jungle", "muscle"),
        ("muscle", "black"),
        ("meat", "fish"),
        ("mountains", "paws"),
        ("tree", "tail"),
        ("domestic", "inactive"),
        ("spots", "longleg"),
        ("bush", "meat"),
        ("buckteeth", "smelly"),
        ("slow", "strong"),
        ("blue", "coastal"),
    ),
}
"""The 20 most biased (biased, context) pairs of each data set, in its own class names."""

AWA_GROUPS = {
    "texture": "patches spots stripes furry hairless toughskin",
    "character": "fierce timid smart group solitary nestspot domestic",
    "colour": "black white blue brown gray orange red yellow",
    "parts": (
        "flippers hands hooves pads paws longleg longneck tail chewteeth meatteeth "
        "buckteeth strainteeth horns claws tusks bipedal quadrapedal"
    ),
    "activity": "flys hops swims tunnels walks fast slow strong weak muscle",
    "food": (
        "fish meat plankton vegetation insects forager grazer hunter scavenger skimmer stalker"
    ),
    "habitat": (
        "coastal desert bush plains forest fields jungle mountains ocean ground water tree cave"
    ),
    "behaviour": "active inactive nocturnal hibernate agility",
    "shape": "big small bulbous lean",
}
"""The nine groups, as in Kim et al.'s reproduction. Some attributes are in none."""
